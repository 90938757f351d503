"""The methods, by the name that `--method` takes."""

from moefast.models.causal_moe.model import CausalMoE
from moefast.models.method import Method

METHODS: dict[str, type[Method]] = {"causal-moe": CausalMoE}

__all__ = ["CausalMoE", "Method"]
