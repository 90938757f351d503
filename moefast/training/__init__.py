"""The training loop and its run folders."""

from moefast.training.checkpoints import load_model

__all__ = ["load_model"]
