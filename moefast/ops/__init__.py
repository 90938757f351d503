"""Ops over K experts. Tensors are expert-major: [K, N, F] for nodes and [K, E] for edges."""

from moefast.ops._aggregate import aggregate
from moefast.ops._attention import attention
from moefast.ops._edge_mask import edge_logits, edge_mask
from moefast.ops._entmax import entmax
from moefast.ops._mask_stats import mask_stats
from moefast.ops._pool import pool

__all__ = ["aggregate", "attention", "edge_logits", "edge_mask", "entmax", "mask_stats", "pool"]
