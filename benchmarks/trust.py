"""Whether uncertainty, novelty, calibration and intervals work: the tables of docs/trust.md.

    python -m benchmarks.trust FOLDER WORK

FOLDER has MoleculeNet's three .csv.gz files. Runs that are already in WORK are not trained again.
The picture is written to WORK/trust.png.
"""

import random
import sys
from pathlib import Path

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from tabulate import tabulate
from torch_geometric.data import Data

import moefast
from benchmarks.molecules import TABLES, scaffold_split, with_scaffolds
from moefast.analysis.figures import new_figure, png
from moefast.data import load_dataset

SPLITS, METHODS = range(3), ("causal-moe", "erm", "forest")
SMALL = {"hidden_channels": 64, "epochs": 12}
MOTIF = {
    "causal-moe": SMALL | {"num_experts": 4, "warm_up_epochs": 5, "gate_epochs": 0},
    "erm": SMALL,
}
ALKANES = (6, 20, 30, 40, 60)
SHARES = torch.arange(2, 21) / 20


def read_table(folder, name, seed):
    """70/10/20 by scaffold. A tenth of the first part is held out for each of the ID splits."""
    table = with_scaffolds(folder, name)
    table["split"] = scaffold_split(table.split.tolist(), seed)
    pool = table.index[table.split == "train"].tolist()
    held_out = random.Random(seed).sample(pool, len(pool) // 5)
    table.loc[held_out[::2], "split"], table.loc[held_out[1::2], "split"] = "id_val", "id_test"
    return table


def trained(data, out, **options):
    if (out / "metrics.json").exists():
        return moefast.load_run(out)
    return moefast.fit(data, out=out, resume=True, test_every_epoch=False, quiet=True, **options)


def calibration_error(p, y):
    """Between the confidence and the accuracy, in five bins of equally many rows."""
    confidence, order = p.amax(1).sort()
    gaps = (confidence - (p.argmax(1) == y)[order].double()).tensor_split(5)
    return float(sum(gap.sum().abs() for gap in gaps) / len(y))


def measured(run, graphs, y):
    """The error is the mean absolute one, or the share of wrong classes."""
    found, row = run.predict(graphs), {}
    if found.intervals is None:
        errors = (found.probabilities.argmax(1) != y).double()
        for name, p in (("raw", found.probabilities), ("calibrated", found.calibrated)):
            row[f"ECE {name}"] = calibration_error(p, y)
            row[f"NLL {name}"] = float(torch.nn.functional.nll_loss(p.log(), y))
    else:
        errors, (lower, upper) = (torch.tensor(found.labels) - y).abs(), found.intervals.T
        covered = ((lower <= y) & (y <= upper)).double()
        row = {"covered": float(covered.mean()), "width": float((upper - lower).mean())}
    shuffled = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))  # for ties
    ranked = errors[shuffled][found.uncertainty[shuffled].argsort(stable=True)]
    trusted, rest = (float(half.mean()) for half in ranked.tensor_split(2))
    curve = {float(share): float(ranked[: int(share * len(y))].mean()) for share in SHARES}
    novel = float(found.novel.double().mean())
    return {"trusted": trusted, "rest": rest, "lower": trusted < rest, "novel": novel} | row, curve


def cases(tables, work):
    """Each run, and its graphs and labels in `id_test` and in `test`."""
    for (name, seed), table in tables.items():
        parts = {split: table[table.split == split] for split in ("id_test", "test")}
        parts = {k: (v.smiles.tolist(), torch.tensor(v.label.tolist())) for k, v in parts.items()}
        for method in METHODS:
            yield (
                name,
                method,
                trained(table, work / f"{name}{seed}-{method}", method=method),
                parts,
            )
        if name == "esol":  # where one seed ranks the errors poorly
            run = trained(table, work / f"{name}{seed}-seeds", seeds=[0, 1, 2])
            yield name, "causal-moe, 3 seeds", run, parts
    for seed in SPLITS:
        data, parts = load_dataset("motif", domain="size", num_graphs=6000, seed=seed), {}
        for split in ("id_test", "test"):
            each = map(data.graphs.collate, data.splits[split].split(1))
            parts[split] = (
                [Data(g.x, g.edge_index) for g in each],
                data.graphs.y[data.splits[split]],
            )
        for method, options in MOTIF.items():
            run = trained(data, work / f"motif{seed}-{method}", method=method, **options)
            yield "motif", method, run, parts


def between_tables(tables, work):
    """A table's held-out molecules against another's test molecules that it does not have."""
    for (name, seed), table in tables.items():
        run = moefast.load_run(work / f"{name}{seed}-erm")  # the novelty is that of any method
        for other in sorted(TABLES.keys() - {name}):
            new = tables[other, seed].query("split == 'test'").smiles
            theirs = run.predict(new[~new.isin(table.smiles)].tolist()).novelty
            row = {"trained on": name, "other": other, "novel": float((theirs > 1).double().mean())}
            for split in ("id_test", "test"):
                own = run.predict(table.smiles[table.split == split].tolist()).novelty
                marks = [0] * len(own) + [1] * len(theirs)
                row[f"AUC from {split}"] = roc_auc_score(marks, torch.cat([own, theirs]))
            yield row


def alkanes(work):
    for name in ("bace", "esol"):
        for seed in SPLITS:
            run = moefast.load_run(work / f"{name}{seed}-causal-moe")
            found = run.predict(["C" * length for length in ALKANES])
            for i, length in enumerate(ALKANES):
                answer = found.labels[i] if name == "esol" else float(found.probabilities[i, 1])
                row = {"data": name, "carbons": length, "answer": answer}
                yield row | {"novelty": float(found.novelty[i])}


def picture(curves):
    figure, means = new_figure(13, 3.3), curves.groupby(["data", "method"], sort=False).mean()
    for axes, name in zip(figure.subplots(1, 4), [*TABLES, "motif"], strict=True):
        for method, curve in means.loc[name].iterrows():
            axes.plot(curve.index, curve, label=method)
        title = {"motif": "Motif by size"}.get(name, name.upper())
        error = "mean absolute error" if name == "esol" else "share of wrong classes"
        axes.set(title=title, xlabel="share kept, least uncertain first", ylabel=error, ylim=0)
        axes.grid(alpha=0.25)
    figure.axes[0].legend(frameon=False)
    return png(figure)


def show(rows, keys, how="mean"):
    table = pd.DataFrame(rows).groupby(keys, sort=False).agg(how).reset_index()
    print(tabulate(table, "keys", "github", floatfmt=".3f", showindex=False), end="\n\n")


def main(folder, work):
    tables = {(name, seed): read_table(folder, name, seed) for name in TABLES for seed in SPLITS}
    rows, curves = [], []
    for name, method, run, parts in cases(tables, work):
        for split, part in parts.items():
            row, curve = measured(run, *part)
            rows.append({"split": split, "data": name, "method": method} | row)
            curves += [{"data": name, "method": method} | curve] * (split == "test")
    show(sorted(rows, key=lambda row: row["split"]), ["split", "data", "method"])
    show(between_tables(tables, work), ["trained on", "other"])
    show(alkanes(work), ["data", "carbons"], ["min", "max"])
    (work / "trust.png").write_bytes(picture(pd.DataFrame(curves)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
