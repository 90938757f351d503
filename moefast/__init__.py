"""Fused mixtures of experts for out-of-distribution graph learning."""

from typing import TYPE_CHECKING

from moefast import ops
from moefast.common import VERSION
from moefast.common.lazy import lazy_names
from moefast.ops.backend import backend_for, empty_cache, use_backend
from moefast.ops.plan import GraphPlan

if TYPE_CHECKING:
    from moefast import nn, transforms
    from moefast.data.registered import register_dataset
    from moefast.models import ERM, CausalMoE, GraphMETRO, register_method
    from moefast.models.own_backbone import register_backbone
    from moefast.runs.fitting import cross_validate, fit
    from moefast.runs.inference import load_run
    from moefast.swap import accelerate, acceleration_report
else:
    _HOMES = {
        "models": "ERM CausalMoE GraphMETRO register_method",
        "models.own_backbone": "register_backbone",
        "data.registered": "register_dataset",
        "training": "fit load_run",
        "runs.fitting": "cross_validate",
        "swap": "accelerate acceleration_report",
    }
    __getattr__, __dir__ = lazy_names(__name__, _HOMES)

__version__ = VERSION
__all__ = [
    "ERM",
    "CausalMoE",
    "GraphMETRO",
    "GraphPlan",
    "accelerate",
    "acceleration_report",
    "backend_for",
    "cross_validate",
    "empty_cache",
    "fit",
    "load_run",
    "nn",
    "ops",
    "register_backbone",
    "register_dataset",
    "register_method",
    "transforms",
    "use_backend",
]
