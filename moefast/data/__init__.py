"""Datasets with in-distribution and out-of-distribution splits, and molecules as graphs."""

from moefast.data.benchmarks.datasets import load_dataset
from moefast.data.user.molecule_graphs import from_smiles

__all__ = ["from_smiles", "load_dataset"]
