"""Predict with a run: one row for each row of the file, in order, averaged over the run's seeds."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from moefast.cli.command import Parser, chosen_device, command, reading_options
from moefast.common.csv_output import is_standard_output, write_csv
from moefast.data.likeness import USUAL_SHARE
from moefast.runs.inference import ROWS_AT_ONCE, read_in_pieces
from moefast.runs.prediction_table import prediction_columns
from moefast.runs.trained import TrainedRun
from moefast.runs.trust import COVERAGE, Trust


@command(on_interrupt="nothing was written")
def main(arguments: Sequence[str] | None) -> None:
    parser = Parser(prog="moefast predict", description=__doc__)
    parser.add_path("run", "RUN", "a run folder")
    parser.add_path("file", "FILE", "a table, an SDF or PyG file, or a TU or OGB folder")
    parser.add_path("--out", "CSV", "the file to write (default: standard output)")
    covered = f"the share of amounts that the intervals should hold (default: {COVERAGE})"
    parser.add_argument("--coverage", type=float, metavar="X", help=covered)
    parser.add_argument("--embeddings", action="store_true", help="add each row's vector")
    parser.add_reading_options()
    parser.add_relocation_options()
    parser.add_device_options()
    given = vars(parser.parse_args(arguments))
    out, file = given.get("out"), given["file"]
    inputs = [path for path in (file, given.get("edges")) if path and path.exists()]
    if out is not None and out.exists() and (out.is_dir() or any(map(out.samefile, inputs))):
        raise ValueError(f"--out {out} is {'a folder' if out.is_dir() else 'the input file'}")
    out = None if out and is_standard_output(out) else out
    counts = Counter[str]()

    def rows(run: TrainedRun) -> Iterator[Sequence[Any]]:
        trust = Trust(run)
        for records in read_in_pieces(run, file, ROWS_AT_ONCE, **reading_options(given)):
            found = trust.predict(records, given.get("coverage"), "embeddings" in given)
            columns = prediction_columns(run, records, found, counts["rows"])
            if not counts["rows"]:
                yield list(columns)
            yield from zip(*columns.values(), strict=True)
            novel = int((found.novelty > 1).sum())
            counts.update(rows=len(records), failed=len(found.errors), novel=novel)

    with chosen_device(given) as device:
        run = TrainedRun(given["run"], device)
        run.relocate(given.get("data"))
        write_csv(out, rows(run))
    if counts["novel"]:
        warnings.warn(
            f"{counts['novel']} of {counts['rows'] - counts['failed']} rows are unlike the "
            f"training data, and marked as novel; {1 - USUAL_SHARE:.0%} of rows like it would be",
            stacklevel=1,
        )
    if out is not None:
        print(f"wrote {counts['rows']} rows to {out}, {counts['failed']} without a prediction")
