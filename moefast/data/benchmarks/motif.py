"""GOOD-Motif and CFP-Motif: a base graph joined to one of three motifs, which decides the label."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from moefast.common.log import hides_bars
from moefast.data.graphs import Built, Graphs, check_sizes, offsets
from moefast.data.splits import carve

Edges = list[tuple[int, int]]

MOTIF_NODES = 5
MOTIFS: tuple[Edges, ...] = (
    [(1, 2), (2, 3), (3, 4), (4, 1), (0, 1), (0, 4)],  # house
    [(0, 1), (1, 2), (2, 3), (3, 4), (4, 0)],  # cycle
    [(1, 2), (2, 3), (3, 4), (4, 1), (0, 1), (0, 3)],  # crane
)
LABEL_NOISE = 0.1
FEWEST_EDGES = 12  # a pentagon and its bridge, in both directions
EDGES_PER_ATTEMPT = 20  # one attempt at a random edge for this many edges


class Base(NamedTuple):
    num_nodes: int
    edges: Edges
    anchors: range  # a random edge needs one of these as an end


def _chain(first: int, end: int) -> Edges:
    return [(node, node + 1) for node in range(first, end - 1)]


def wheel(width: int) -> Base:
    rim = _chain(1, width) + ([(width - 1, 1)] if width > 3 else [])
    return Base(width, [(0, node) for node in range(1, width)] + rim, range(width))


def tree(width: int) -> Base:
    height = max(1, width.bit_length() - 2)
    size = 2 ** (height + 1) - 1
    return Base(size, [((node - 1) // 2, node) for node in range(1, size)], range(size))


def ladder(width: int) -> Base:
    rungs = [(node, node + width) for node in range(width)]
    return Base(2 * width, _chain(0, width) + _chain(width, 2 * width) + rungs, range(2 * width))


def star(width: int) -> Base:
    return Base(width + 1, [(0, leaf) for leaf in range(1, width + 1)], range(1))


def path(width: int) -> Base:
    return Base(width, _chain(0, width), range(1, width - 1))


def circular_ladder(width: int) -> Base:
    size, edges, anchors = ladder(width)
    return Base(size, [*edges, (width - 1, 0), (size - 1, width)], anchors)


def pseudofractal(width: int) -> Base:
    """Dorogovtsev, Goltsev and Mendes's: each round puts a triangle on every edge."""
    size, edges = 2, [(0, 1)]
    while len(edges) < max(width, 3):
        added = [(end, size + i) for i, edge in enumerate(edges) for end in edge]
        size, edges = size + len(edges), edges + added
    return Base(size, edges, range(size))


BASES = (wheel, tree, ladder, star, path)  # in the order of GOOD's ids
CFP_BASES = (wheel, tree, ladder, circular_ladder, pseudofractal)
CFP_SHIFTS = ("covariate", "FIIF", "PIIF")
SIZE_BIAS = 0.9  # how often, in FIIF and PIIF, a training graph's size gives its class away


def motif_graph(base: Base, motif: int, rng: np.random.Generator) -> Edges:
    """Both directions of every edge, sorted. The motif is on the last five nodes."""
    first = base.num_nodes
    size = first + MOTIF_NODES
    bridge = (int(rng.integers(first)), first)
    undirected = [*base.edges, *((first + u, first + v) for u, v in MOTIFS[motif]), bridge]
    edges = {*undirected, *((v, u) for u, v in undirected)}
    for _ in range(len(undirected) // EDGES_PER_ATTEMPT):
        u = v = 0
        while u == v or (u, v) in edges:
            u, v = rng.integers(size, size=2).tolist()
        if u in base.anchors or v in base.anchors:
            edges |= {(u, v), (v, u)}
    return sorted(edges)


def generate(domain: str, num_graphs: int, seed: int) -> Built:
    """GOOD-Motif's covariate shift over `domain` (basis or size)."""
    rng = np.random.default_rng(seed)
    env_id = _environments(num_graphs, rng)
    width = rng.integers(-5, 6, size=num_graphs)
    if domain == "basis":
        base_id = env_id
        width += 10
    else:
        base_id = rng.integers(len(BASES), size=num_graphs)
        width += np.array([6, 10, 15, 30, 70])[env_id]
    return _build([BASES[i] for i in base_id], width, *_labels(num_graphs, rng), env_id, rng)


def generate_cfp(shift: str, num_graphs: int, seed: int) -> Built:
    """In training the size follows the motif (FIIF), the noisy label (PIIF), or neither."""
    rng = np.random.default_rng(seed)
    env_id = _environments(num_graphs, rng)
    motif, label = _labels(num_graphs, rng)
    width = 10 + rng.integers(-5, 6, size=num_graphs)
    if shift != "covariate":
        cause = motif if shift == "FIIF" else label
        width += 10 * np.where(rng.random(num_graphs) < SIZE_BIAS, cause, 1)
        width = np.where(env_id < 3, width, rng.integers(10, 31, size=num_graphs))
    return _build([CFP_BASES[i] for i in env_id], width, motif, label, env_id, rng)


def _environments(num_graphs: int, rng: np.random.Generator) -> np.ndarray:
    """0 to 2 in the training pool, then 3 for `val` and 4 for `test`."""
    if num_graphs < 10:
        raise ValueError(f"num_graphs must be at least 10 to fill every split, got {num_graphs}")
    check_sizes("a generated dataset of this size", 0, FEWEST_EDGES * num_graphs)
    held_out = num_graphs // 10
    pool = rng.integers(3, size=num_graphs - 2 * held_out)
    return np.concatenate([pool, np.repeat([3, 4], held_out)])


def _labels(num_graphs: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    motif = rng.integers(len(MOTIFS), size=num_graphs)
    noisy = rng.random(num_graphs) < LABEL_NOISE
    return motif, np.where(noisy, rng.integers(len(MOTIFS), size=num_graphs), motif)


def _build(
    bases: Sequence[Callable[[int], Base]],
    width: np.ndarray,
    motif: np.ndarray,
    label: np.ndarray,
    env_id: np.ndarray,
    rng: np.random.Generator,
) -> Built:
    num_graphs, pool = len(env_id), int((env_id < 3).sum())
    held_out = (num_graphs - pool) // 2
    base_sizes, edge_lists = [], []
    hidden = hides_bars()
    for i in tqdm(range(num_graphs), "generating Motif", unit="graph", leave=False, disable=hidden):
        base = bases[i](int(width[i]))
        base_sizes.append(base.num_nodes)
        edge_lists.append(motif_graph(base, motif[i], rng))

    edge_index = torch.from_numpy(np.array(list(chain.from_iterable(edge_lists))).T.copy())
    edge_ptr = offsets([len(edges) for edges in edge_lists])
    first_motif_node = torch.tensor(base_sizes)
    node_ptr = offsets(first_motif_node + MOTIF_NODES)
    graphs = Graphs(
        x=torch.ones(int(node_ptr[-1]), 1),
        edge_index=edge_index,
        node_ptr=node_ptr,
        edge_ptr=edge_ptr,
        y=torch.from_numpy(label),
        edge_gt=(edge_index >= first_motif_node.repeat_interleave(edge_ptr.diff())).all(0),
        env_id=torch.from_numpy(env_id),
    )
    return graphs, carve(torch.arange(pool), held_out, rng) | {
        "val": torch.arange(pool, pool + held_out),
        "test": torch.arange(pool + held_out, num_graphs),
    }
