"""From records to a dataset: the one place where each row and column gets its role."""

import hashlib
import re
import warnings
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from moefast.data.config import DataConfig
from moefast.data.formats import molecules
from moefast.data.formats.records import Records
from moefast.data.formats.table import listed
from moefast.data.graphs import Dataset
from moefast.data.schema import REVISION, Coding, Schema, Targets, class_shares
from moefast.data.user import network
from moefast.data.user.graph_columns import find_features, require_no_target, with_graph_columns
from moefast.data.user.labels import read_targets, warn_of_qualifiers
from moefast.data.user.names import find_column, plain_name
from moefast.data.user.reports import warn_of_problems
from moefast.data.user.split_choice import RULES, choose_split
from moefast.data.user.splits import environments, fold_records, split_records

IMBALANCE = 3  # the commonest class is at least this many times the rarest


class EarlierRun(NamedTuple):
    """What a run of an earlier revision of these rules decided. Its data is opened that way."""

    schema: Schema
    source: str

    def adapt(self, records: Records, config: DataConfig) -> tuple[Records, DataConfig]:
        rule = re.sub(r"^.*?, split by |, content \w+$", "", self.source)
        if config.split is None:
            named = (name for name in records.columns if plain_name(name) == "split")
            config = replace(
                config, split=rule if rule in RULES[records.inputs] else next(named, None)
            )
        return replace(records, stored_splits={}, typed=frozenset(records.columns)), config


def own_dataset(records: Records, config: DataConfig, earlier: EarlierRun | None = None) -> Dataset:
    """Graph i is row i of the file; the splits leave out the rows that cannot be used."""
    inputs = find_features(records, config.features or ())
    records = with_graph_columns(records, inputs, config.decimal)
    if len(records.problems) > len(records) / 2:
        row = min(records.problems)
        raise ValueError(
            f"{len(records.problems)} of {len(records)} rows cannot be read, the first being "
            f"{records.place(row)}: {records.problems[row]}"
        )
    if earlier:
        records, config = earlier.adapt(records, config)
    ids = config.id_column and find_column(records.columns, config.id_column, "--id-column")
    domains = config.environment and find_column(
        records.columns, config.environment, "--environment"
    )
    named = [find_column(records.columns, name, "--target") for name in config.target or ()]
    require_no_target(inputs, named or records.label_columns)
    taken = {name for name in (records.key_column, ids, *inputs) if name}
    no_splits = {*taken, *(named or records.label_columns)}
    if domains and plain_name(domains) != "split":
        no_splits.add(domains)
    choice = choose_split(records, config, no_splits)
    taken |= {*choice.reserved, domains}

    targets, y = read_targets(records, config, taken, earlier and earlier.schema.targets)
    blank = y < 0 if y.dim() == 1 else y.isnan().all(1)
    rows, nodes = (~blank).nonzero().flatten(), records.inputs == "nodes"
    notes = list(records.notes)
    if not nodes:
        unlabelled = set(blank.nonzero().flatten().tolist()) - records.problems.keys()
        warn_of_problems(records, records.problems, "is left out")
        warn_of_problems(records, dict.fromkeys(unlabelled, "it has no label"), "is left out")
    elif blank.any():
        notes.append(f"{int(blank.sum())} nodes have no label, and only pass messages")
    if targets.task == "regression":
        warn_of_qualifiers(records, rows.tolist())
    if config.folds:
        classes = y if targets.task == "classification" else torch.zeros(len(y))
        splits, env_id, split_notes = fold_records(records, rows, choice, config, classes)
    else:
        splits, env_id, split_notes = split_records(records, rows, choice, config, bool(earlier))
    if domains:
        env_id = environments(records, domains, splits["train"])
    notes, split, features = notes + split_notes, choice.rule, []
    split += f" (fold {config.fold} of {config.folds})" if config.folds else ""

    taken |= set(targets.names)
    if nodes and records.key_column:
        features = earlier.schema.features if earlier else network.feature_columns(records, taken)
        records = network.with_features(records, features, config.decimal)
    elif unused := [name for name in records.columns if name not in taken]:
        notes.append(f"not used: the columns {listed(unused)}")
    positive = [each[1] for each in targets.classes if len(each) == 2 and each != ["0", "1"]]
    if positive:
        notes.append(f"the positive class is {listed(dict.fromkeys(positive))} (see --positive)")

    prior = []
    if targets.task == "classification":
        y = y.clamp(min=0)
        prior = class_shares(y[splits["train"]], targets.num_outputs)
        _check_classes(targets.classes[0], prior, split)
    elif targets.task == "regression":
        targets, y = _standardised(targets, y, splits["train"])
    revision = earlier.schema.revision if earlier else REVISION
    schema = Schema(records.inputs, *_codings(records), targets, prior, features, revision, inputs)
    graphs = replace(records.encoded(schema)[0], y=y if y.dim() == 1 else y.float(), env_id=env_id)

    present = [share for share in prior if share]
    imbalanced = bool(present) and max(present) >= IMBALANCE * min(present)
    if nodes:  # a network is trained whole, so its classes cannot be drawn
        screen, imbalanced = imbalanced and len(prior) == 2, False
    else:
        screen = records.molecules and len(prior) == 2
    metric = "roc_auc" if imbalanced or screen or targets.task == "multilabel" else "accuracy"
    digest = hashlib.sha256()  # so that a run cannot be resumed on other data
    for tensor in (*graphs.tensors().values(), *splits.values()):
        digest.update(tensor.contiguous().numpy().data)
    source = f"{len(graphs)} {schema.inputs}, split by {split}, content {digest.hexdigest()[:12]}"
    metric = "rmse" if targets.task == "regression" else metric
    return Dataset(
        graphs, splits, targets.num_outputs, source, schema, metric, imbalanced, (*notes,)
    )


def _codings(records: Records) -> tuple[Coding, Coding]:
    if records.molecules:
        return molecules.CODINGS
    graphs = records.graphs
    assert graphs.edge_attr is not None
    nodes = Coding.fitted("node", graphs.x, records.node_categories)
    if not len(graphs.edge_attr):
        return nodes, Coding()
    return nodes, Coding.fitted("edge", graphs.edge_attr, records.edge_categories)


def _check_classes(names: list[str], prior: list[float], split: str) -> None:
    absent = [name for name, share in zip(names, prior, strict=True) if not share]
    if len(names) - len(absent) < 2:
        raise ValueError(
            f"split by {split}, the training graphs have one class: try --split random"
        )
    if absent:
        warnings.warn(f"no training graph has the class {listed(absent)}", stacklevel=2)


def _standardised(targets: Targets, y: Tensor, train: Tensor) -> tuple[Targets, Tensor]:
    center = y[train].nanmean(0)
    scale = (y[train] - center).square().nanmean(0).sqrt()
    if not (varies := (scale > 0) & scale.isfinite()).all():
        name = targets.names[int((~varies).nonzero()[0])]
        raise ValueError(
            f"the column {name!r} does not vary over the training graphs, or overflows"
        )
    return replace(targets, center=center.tolist(), scale=scale.tolist()), (y - center) / scale
