"""The closing table of a run."""

from statistics import mean, stdev
from typing import Any

from moefast.training.metrics import METRIC

COLUMNS = {"id_test": "ID test", "val": "OOD val", "test": "OOD test"}


def closing_table(runs: list[dict[str, Any]]) -> str:
    columns = {title: [run[k] for run in runs] for k, title in COLUMNS.items() if k in runs[0]}
    rows = [["seed", *columns, "epoch", "minutes"]]
    for i, run in enumerate(runs):
        scores = [_percent(values[i : i + 1]) for values in columns.values()]
        rows.append([str(run["seed"]), *scores, str(run["epoch"]), f"{run['seconds'] / 60:.1f}"])
    if len(runs) > 1:
        rows.append(["mean", *map(_percent, columns.values()), "", ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{METRIC.capitalize()} (%) at the epoch with the best OOD val:"]
    lines += ["  " + "   ".join(map(str.rjust, row, widths)).rstrip() for row in rows]

    if "at_best_id_val" in runs[0]:
        id_test, test = (
            _percent([run["at_best_id_val"][split] for run in runs])
            for split in ("id_test", "test")
        )
        lines.append(f"At the best ID val instead: ID test {id_test}, OOD test {test}")
    for run in runs:
        if diagnostics := run["diagnostics"]["test"]:
            lines.append(f"Seed {run['seed']} on OOD test:")
            for name, values in diagnostics.items():
                numbers = values if isinstance(values, list) else [values]
                lines.append(
                    f"  {name.replace('_', ' '):18}" + " ".join(f"{x:.2f}" for x in numbers)
                )
    return "\n".join(lines)


def _percent(values: list[float]) -> str:
    spread = f" +- {100 * stdev(values):.1f}" if len(values) > 1 else ""
    return f"{100 * mean(values):.1f}{spread}"
