"""Fused mixtures of experts for out-of-distribution graph learning."""

from moefast import ops
from moefast.models import CausalMoE
from moefast.ops._backend import backend_for, empty_cache, use_backend
from moefast.ops._plan import GraphPlan

__version__ = "0.1.0"
__all__ = ["CausalMoE", "GraphPlan", "backend_for", "empty_cache", "ops", "use_backend"]
