"""Cross-validation: a folder with an ordinary run for each fold."""

from dataclasses import replace
from itertools import starmap
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from moefast.common.log import logger
from moefast.data.formats.records import Records
from moefast.data.graphs import Dataset
from moefast.runs import folder as run_folder
from moefast.runs.config import RunConfig, normalised
from moefast.runs.names import last_folder, new_folder
from moefast.runs.report import text_table
from moefast.runs.resuming import amended, resumed_options
from moefast.runs.run import Outcome, checked_job, claimed, start_run
from moefast.runs.runner import Runner, Work
from moefast.training.scoring import TITLES, format_scores
from moefast.training.team import Team


class Fold(NamedTuple):
    folder: Path  # which has a copy of its data
    options: dict[str, Any]


def asks_for_folds(given: dict[str, Any], out: Path | None, resume: bool) -> bool:
    """With --fold, a run is an ordinary one."""
    if given.get("fold") is not None:
        return False
    folder = out or last_folder(given)
    if resume and run_folder.read_folds(folder):
        return True
    if resume and run_folder.read_config(folder) and run_folder.has_trained(folder):
        return False
    return given.get("folds") is not None


def train_folds(
    given: dict[str, Any],
    out: Path | None,
    runner: Runner,
    resume: bool,
    records: Records | Dataset | None = None,
) -> Work[Outcome]:
    team, alone = runner.team, replace(runner, team=Team())
    folder, folds = team.from_leader(lambda: plan_folds(given, out, alone, resume, records))

    def train(number: int, fold: Fold) -> Work[Outcome]:
        logger.info(f"\nfold {number} of {len(folds)}")
        return start_run(fold.options, fold.folder, runner, resume=True)

    yield from runner.together(starmap(train, enumerate(folds)))
    return Outcome(folder, team.from_leader(lambda: folds_table(folder)))


def plan_folds(
    given: dict[str, Any],
    out: Path | None,
    runner: Runner,
    resume: bool,
    records: Records | Dataset | None = None,
) -> tuple[Path, list[Fold]]:
    """Check every fold and write its config and data, so that none is refused after hours."""
    out = out or (last_folder(given) if resume else None)
    if out and not (resume and run_folder.read_folds(out)):
        run_folder.require_unused(out)
    options = _joined_options(out, normalised(given)) if out and resume else normalised(given)
    count = RunConfig.from_options(options).data.folds
    folder, folds, shared = out, [], dict[str, Any]()
    for number in range(count):
        own, place = options | shared | {"fold": number}, folder and fold_folder(folder, number)
        goes_on = resume and place is not None
        try:
            asked = resumed_options(place, own) if place and goes_on else own
            job = checked_job(asked, place if goes_on else None, runner, records)
        except ValueError as error:
            if number:
                raise ValueError(f"in fold {number}, {error}") from error
            raise
        shared = {"metric": job.scorer.metric}  # another fold's labels may suggest another
        folder = folder or new_folder(given)
        folds.append(fold := Fold(fold_folder(folder, number), options | shared | {"fold": number}))
        if not run_folder.has_trained(fold.folder):
            with claimed(fold.folder):
                run_folder.write_config(fold.folder, job.config, job.dataset, copy_data=True)
    assert folder is not None
    run_folder.write_folds(folder, options)
    return folder, folds


def _joined_options(folder: Path, asked: dict[str, Any]) -> dict[str, Any]:
    """All that was asked so far, so that folds which start later get it too."""
    if (stored := run_folder.read_folds(folder)) is None:
        return asked
    earlier = stored["given"]
    seeds = dict.fromkeys([*earlier.get("seeds", [0]), *asked.get("seeds", [])])
    joined = earlier | asked if run_folder.has_trained(folder) else amended(earlier, asked)
    return joined | {"seeds": list(seeds)}


def fold_folder(folder: Path, number: int) -> Path:
    return folder / f"fold-{number}"


def fold_folders(folder: Path) -> list[Path]:
    count = run_folder.FOLDS.read(folder / "folds.json")["given"]["folds"]
    return [fold_folder(folder, number) for number in range(count)]


def folds_table(folder: Path) -> str:
    """Each fold's mean over its seeds, and the mean and deviation over the folds."""
    stored = [run_folder.read_metrics(each) for each in fold_folders(folder)]
    metric, folds = stored[0]["metric"], [each["runs"] for each in stored]
    columns = {
        split: [mean(run[split] for run in runs) if split in runs[0] else None for runs in folds]
        for split in ("id_test", "val", "test")
    }
    scored = {split: [x for x in column if x is not None] for split, column in columns.items()}
    scored = {split: scores for split, scores in scored.items() if scores}
    every = [score for scores in scored.values() for score in scores]
    rows = [["fold", *scored]]
    for number in range(len(folds)):
        scores = (columns[split][number] for split in scored)
        cells = ("-" if x is None else format_scores(metric, [x], every) for x in scores)
        rows.append([str(number), *cells])
    rows.append(["mean", *(format_scores(metric, scores, every) for scores in scored.values())])
    return f"{TITLES[metric]} of each fold, at the epoch with its best val:\n{text_table(rows)}"
