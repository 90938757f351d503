"""Layers for building a mixture of experts, and drop-in functions for PyG and entmax."""

from moefast.nn.edge_masker import EdgeMasker
from moefast.nn.experts import Experts
from moefast.nn.functional import (
    entmax15,
    entmax_bisect,
    global_add_pool,
    global_max_pool,
    global_mean_pool,
    sparsemax,
)
from moefast.nn.gate import EntmaxGate
from moefast.nn.losses import diversity_loss
from moefast.nn.pyg.model import GINE

__all__ = [
    "GINE",
    "EdgeMasker",
    "EntmaxGate",
    "Experts",
    "diversity_loss",
    "entmax15",
    "entmax_bisect",
    "global_add_pool",
    "global_max_pool",
    "global_mean_pool",
    "sparsemax",
]
