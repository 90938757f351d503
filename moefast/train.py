"""Train a method on a dataset. Flags override the dataset's preset, which overrides defaults."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from moefast._command import Parser, run_command
from moefast.models import METHODS
from moefast.ops._backend import BACKENDS, use_backend
from moefast.training.config import DataConfig, RunConfig, TrainConfig
from moefast.training.report import closing_table
from moefast.training.run import resumed_config, train


def _parser() -> Parser:
    parser = Parser(prog="python -m moefast.train", usage="%(prog)s --dataset NAME [options]")
    parser.description = __doc__
    add = parser.add_argument
    add("--method", metavar="|".join(METHODS), help="default: causal-moe")
    add("--preset", metavar="full|small", help="default: full; small is a quick run of motif")
    add("--seeds", type=int, nargs="+", metavar="N", help="one model for each (default: 0)")
    add("--backend", metavar="|".join(BACKENDS), help="default: the fastest for the device")
    add("--device", help="default: cpu")
    add("--out", type=Path, metavar="RUN", help="the run folder (default: runs/DATASET-N)")
    add("--resume", action="store_true", help="continue RUN, or the dataset's last run")
    parser.add_options("data", DataConfig)
    parser.add_options("training", TrainConfig)
    for name, method in METHODS.items():
        parser.add_options(name, method.Config)
    return parser


def _default_folder(dataset: str, resume: bool) -> Path:
    suffixes = (path.name.rpartition("-")[2] for path in Path("runs").glob(f"{dataset}-*"))
    last = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
    return Path("runs", f"{dataset}-{last if resume and last else last + 1}")


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use --device {name}: {str(error).splitlines()[0]}") from error


def _train(arguments: Sequence[str] | None) -> None:
    given = vars(_parser().parse_args(arguments))
    resume, backend = given.pop("resume", False), given.pop("backend", None)
    device = _device(given.pop("device", "cpu"))
    folder = given.pop("out", None) or _default_folder(given.get("dataset", ""), resume)
    if "good_root" in given:
        given["good_root"] = str(Path(given["good_root"]).expanduser().resolve())
    config = resumed_config(folder, given) if resume else RunConfig.from_options(given)
    with use_backend(backend) if backend else nullcontext():
        runs = train(config, folder, device, resume)
    print("\n" + closing_table(runs))


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(lambda: _train(arguments), "pass --resume to go on from the last epoch")


if __name__ == "__main__":
    sys.exit(main())
