"""Accuracy on three of MoleculeNet's tables, each under three 70/10/20 splits by scaffold.

    python -m benchmarks.molecules FOLDER    # the folder with the three .csv.gz files

It writes the nine tables of docs/results.md, with the columns smiles, label and split.
"""

import random
import sys
from collections import defaultdict
from pathlib import Path

import pandas as pd

from moefast.data.formats.molecules import featurise

TABLES = {
    "esol": ("ESOL_delaney-processed.csv.gz", "measured log solubility in mols per litre"),
    "bace": ("bace.csv.gz", "Class"),
    "bbbp": ("BBBP.csv.gz", "p_np"),
}


def scaffold_split(scaffolds, seed):
    """Scaffolds in a random order, but those that would fill half of `val` go to `train`."""
    groups, total = defaultdict(list), len(scaffolds)
    for row, scaffold in enumerate(scaffolds):
        groups[scaffold].append(row)
    order = list(groups.values())
    random.Random(seed).shuffle(order)
    order.sort(key=lambda rows: len(rows) <= total / 20)
    parts, done = {}, 0
    for rows in order:
        part = "train" if done < 0.7 * total else "val" if done < 0.8 * total else "test"
        parts |= dict.fromkeys(rows, part)
        done += len(rows)
    return [parts[row] for row in range(total)]


def with_scaffolds(folder, name):
    """A table's readable molecules. The column `split` holds their scaffolds."""
    file, target = TABLES[name]
    source = pd.read_csv(folder / file)
    read = featurise(source.smiles.str.strip().tolist(), with_scaffolds=True)
    columns = {"smiles": read.graphs.texts, "label": source[target], "split": read.scaffolds}
    return pd.DataFrame(columns).drop(list(read.problems)).reset_index(drop=True)


if __name__ == "__main__":
    for name in TABLES:
        table = with_scaffolds(Path(sys.argv[1]), name)
        for seed in range(3):
            split = scaffold_split(table.split.tolist(), seed)
            table.assign(split=split).to_csv(f"{name}{seed}.csv", index=False)
