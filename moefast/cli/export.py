"""Write a run's models as one torch.export program, which needs only PyTorch."""

from collections.abc import Sequence

from moefast.cli.command import Parser, command
from moefast.runs.folder import PROGRAM_FILE
from moefast.runs.inference import load_run


@command(on_interrupt="nothing was written")
def main(arguments: Sequence[str] | None) -> None:
    parser = Parser(prog="moefast export", description=__doc__)
    parser.add_path("run", "RUN", "a run folder")
    parser.add_path("--out", "FILE", f"the .pt2 file to write (default: RUN/{PROGRAM_FILE})")
    parser.add_import_option()
    given = vars(parser.parse_args(arguments))
    load_run(given["run"]).export(given.get("out"))
