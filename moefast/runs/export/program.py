"""Tracing a run's predictor, checking the trace, and writing it."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from moefast.common.log import logger
from moefast.common.storage import replacing
from moefast.data.graphs import offsets
from moefast.models import METHODS
from moefast.ops.backend import use_backend
from moefast.runs.export.predictor import EDGE_NAMES, NODE_NAMES, Predictor, Tensors, feature_inputs
from moefast.runs.folder import PROGRAM_FILE
from moefast.runs.trained import TrainedRun
from moefast.runs.trust import Trust

DESCRIPTION = "description.json"
KIND, VERSION = "exported run", 1
# Each graph's nodes and edges. No two totals of the first are equal, lest the trace tie them.
TRACED = ((41, 83), (30, 71), (18, 40), (7, 14), (5, 9), (3, 4), (3, 2))
CHECKED = (((1, 0),), ((2, 1),), ((2, 0), (1, 0)), ((150, 400), (1, 0), (6, 9)))
SMALLEST_LIMIT = 2**30  # of a size; a higher one comes from the plan's int32


def export_run(trust: Trust, path: Path | None, labels: dict[str, Any]) -> Path:
    """`labels` names the outputs' columns, for the file's description."""
    run = trust.run
    path = path or run.folder / PROGRAM_FILE
    if path.suffix != ".pt2" or path.is_dir():
        raise ValueError(f"the program needs a file whose name ends in .pt2, and {path} is none")
    try:
        _require_exportable(run)
        calibration = None if trust.task == "regression" else trust.calibration
        predictor = copy.deepcopy(Predictor(run, calibration)).cpu().eval().requires_grad_(False)
        with use_backend("reference"), torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            program = _traced(predictor, example := _drawn(predictor, TRACED))
            _check(program, predictor)
    except ValueError as error:
        raise ValueError(f"cannot export {run.folder}: {error}") from error
    about = _description(run, example) | labels
    with replacing(path) as scratch, scratch.open("wb") as file:
        torch.export.save(program, file, extra_files={DESCRIPTION: json.dumps(about)})
    logger.info(f"wrote {path}, whose program takes these keywords:")
    for name, each in about["inputs"].items():
        logger.info(f"  {name}: {each['dtype']} [{', '.join(map(str, each['shape']))}]")
    return path


def _require_exportable(run: TrainedRun) -> None:
    if not METHODS[run.config.method].descends:
        raise ValueError(f"{run.config.method} is no neural network")
    if getattr(run.config.model, "gate_statistics", "running") != "running":
        raise ValueError("with its --gate-statistics, an answer depends on the rest of the batch")


def _drawn(predictor: Predictor, sizes: tuple[tuple[int, int], ...]) -> Tensors:
    """Random graphs. The file keeps its example, which must therefore be none of the user's."""
    nodes, edges = torch.tensor(sizes).T
    ends = [torch.randint(n, (2, e)) for n, e in sizes]
    given = {"edge_index": torch.cat(ends, 1) + offsets(nodes)[:-1].repeat_interleave(edges)}
    for coding, names, rows in (
        (predictor.schema.nodes, NODE_NAMES, int(nodes.sum())),
        (predictor.edges, EDGE_NAMES, int(edges.sum())),
    ):
        for name, kind in feature_inputs(coding, names).items():
            if isinstance(kind, int):
                given[name] = torch.randn(rows, kind)
            else:
                columns = [torch.tensor(each)[torch.randint(len(each), (rows,))] for each in kind]
                given[name] = torch.stack(columns, 1)
    given = {"x": torch.ones(int(nodes.sum()), 1)} | given
    if predictor.schema.level == "graph":
        given["batch"] = torch.repeat_interleave(nodes)
    if predictor.graph_channels:
        given["graph_attr"] = torch.rand(len(sizes), predictor.graph_channels)
    return given


def _traced(predictor: Predictor, example: Tensors) -> ExportedProgram:
    shapes = {name: {int(name == "edge_index"): Dim.DYNAMIC} for name in example}
    try:
        return torch.export.export(predictor, (), example, dynamic_shapes=shapes, strict=False)
    except Exception as error:  # users' own code may raise anything
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"torch.export cannot trace the model for all sizes: {cause}") from error


def _check(program: ExportedProgram, predictor: Predictor) -> None:
    """A trace takes one path through users' own code, and that must be the only one."""
    spaces = {getattr(node.target, "namespace", "aten") for node in program.graph.nodes}
    if foreign := spaces - {"aten", "prims", "higher_order"}:
        raise ValueError(f"the model calls operators of {min(foreign)}, which PyTorch lacks")
    for size, bounds in program.range_constraints.items():
        if str(size).startswith("s") and bounds.upper < SMALLEST_LIMIT:  # "u" follows from values
            raise ValueError(f"the model takes another path once a size exceeds {bounds.upper}")
    module = program.module()
    for sizes in CHECKED:
        given = _drawn(predictor, sizes)
        try:
            torch.testing.assert_close(module(**given), predictor(**given), rtol=1e-4, atol=1e-5)
        except (AssertionError, RuntimeError) as error:
            nodes, edges = len(given["x"]), given["edge_index"].size(1)
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"the trace and the model disagree on {nodes} nodes and {edges} edges: {cause}"
            ) from error


def _description(run: TrainedRun, example: Tensors) -> dict[str, Any]:
    def layout(name: str, value: torch.Tensor) -> dict[str, Any]:
        rows = "B" if name == "graph_attr" else "E" if name.startswith("edge") else "N"
        shape = [2, rows] if name == "edge_index" else [rows, *value.shape[1:]]
        return {"dtype": str(value.dtype).removeprefix("torch."), "shape": shape}

    schema = run.schema
    return {
        "format": KIND,
        "version": VERSION,
        "method": run.config.method,
        "seeds": list(run.models),
        "inputs": {name: layout(name, value) for name, value in example.items()},
        "features": schema.features or schema.graph_columns,
        "molecule_features": run.config.training.molecule_features,
        "task": schema.targets.task,
    }
