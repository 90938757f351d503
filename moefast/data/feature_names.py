"""Words for the columns of `traits.features_of`."""

from collections.abc import Iterator

from moefast.data.formats import molecules
from moefast.data.schema import Coding, Schema


def feature_names(schema: Schema) -> list[str]:
    if schema.inputs == "molecules":
        return [*_of_molecules(), *schema.graph_columns]
    nodes = schema.features or list(_of_coding("x", schema.nodes))
    return [*nodes, *_of_coding("edge_attr", schema.edges), *schema.graph_columns]


def _of_coding(name: str, coding: Coding) -> Iterator[str]:
    yield from (f"{name}[{column}]" for column in range(coding.width))
    for column, values in enumerate(coding.vocabularies):
        yield from (f"{name} category {column} = {value}" for value in values)


def _of_molecules() -> Iterator[str]:
    symbol = molecules.chem().GetPeriodicTable().GetElementSymbol
    elements, _, degrees, charges, hydrogens, radicals, *_ = map(range, molecules.ATOM_CATEGORIES)

    def kinds(names: tuple[str, ...]) -> list[str]:
        return [*(name.lower() for name in names), "other"]

    atoms = [
        *map(symbol, elements),
        *(f"chirality {k.removeprefix('chi_')}" for k in kinds(molecules.CHIRALITY)),
        *(f"{count} neighbours with H" for count in degrees),
        *(f"charge {code - 5:+}" for code in charges),
        *(f"{count} H" for count in hydrogens),
        *(f"{count} radical electrons" for count in radicals),
        *(f"hybridisation {kind}" for kind in kinds(molecules.HYBRIDISATION)),
        *("not aromatic", "aromatic", "in no ring", "in a ring"),
    ]
    bonds = [
        "other type",
        *(name.lower() for name in molecules.BOND_TYPES),
        *(f"stereo {kind.removeprefix('stereo')}" for kind in kinds(molecules.STEREO)),
        *("not conjugated", "conjugated"),
    ]
    yield from (f"atoms: {name}" for name in atoms)
    yield from (f"bonds: {name}" for name in bonds)
