"""A small table of molecules, whose label is whether they hold nitrogen."""

import shlex
from itertools import product

RINGS = ["c1ccccc1", "C1CCCCC1", "C1CC1", "c1ccsc1", "C1CCOC1", "C1CCC1", "c1ccoc1", "C1CCCC1"]
GROUPS = ["C", "N", "OC", "NC", "ClC", "N#C"]
ROWS = [
    (f"M{i}", group + ring, int("N" in group))
    for i, (ring, group) in enumerate(product(RINGS, GROUPS))
]
TINY = shlex.split(
    "--hidden-channels 8 --num-experts 3 --num-layers 1 --epochs 2 --warm-up-epochs 1"
)


def write_table(path, rows=ROWS, header=("id", "smiles", "label")):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [header, *rows]), "utf-8")
    return path
