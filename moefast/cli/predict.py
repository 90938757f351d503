"""Predict with a run: one row for each row of the file, in order, averaged over the run's seeds."""

from collections.abc import Iterator, Sequence
from typing import Any

from moefast.cli.command import Parser, chosen_device, command, reading_options
from moefast.common.csv_output import is_standard_output, write_csv
from moefast.runs.inference import ROWS_AT_ONCE, read_in_pieces
from moefast.runs.predictions import prediction_rows
from moefast.runs.trained import TrainedRun


@command(on_interrupt="nothing was written")
def main(arguments: Sequence[str] | None) -> None:
    parser = Parser(prog="moefast predict", description=__doc__)
    parser.add_path("run", "RUN", "a run folder")
    parser.add_path("file", "FILE", "a table, an SDF or PyG file, or a TU or OGB folder")
    parser.add_path("--out", "CSV", "the file to write (default: standard output)")
    parser.add_reading_options()
    parser.add_device_options()
    given = vars(parser.parse_args(arguments))
    out, file = given.get("out"), given["file"]
    inputs = [path for path in (file, given.get("edges")) if path and path.exists()]
    if out is not None and out.exists() and (out.is_dir() or any(map(out.samefile, inputs))):
        raise ValueError(f"--out {out} is {'a folder' if out.is_dir() else 'the input file'}")
    out = None if out and is_standard_output(out) else out
    written = failed = 0

    def counted(rows: Iterator[Sequence[Any]]) -> Iterator[Sequence[Any]]:
        nonlocal written, failed
        yield next(rows)  # the header
        for row in rows:
            written, failed = written + 1, failed + (row[-1] is not None)  # the last is `error`
            yield row

    with chosen_device(given) as device:
        run = TrainedRun(given["run"], device)
        pieces = read_in_pieces(run, file, ROWS_AT_ONCE, **reading_options(given))
        write_csv(out, counted(prediction_rows(run, pieces)))
    if out is not None:
        print(f"wrote {written} rows to {out}, {failed} without a prediction")
