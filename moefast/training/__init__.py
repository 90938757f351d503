"""The training loop and its run folders."""

from moefast.training.checkpoints import load_model
from moefast.training.fitting import fit
from moefast.training.inference import load_run

__all__ = ["fit", "load_model", "load_run"]
