"""The methods, by the name that `--method` takes."""

from inspect import get_annotations

from moefast.common.checks import check_choice
from moefast.common.registry import Registry
from moefast.models.baselines import (
    aia,
    ciga,
    coral,
    dann,
    dir,
    eerm,
    ensemble,
    erm_aug,
    forest,
    gala,
    groupdro,
    gsat,
    irm,
    leci,
    lirs,
    mixup,
    srgnn,
    uil,
    vrex,
)
from moefast.models.baselines.erm import ERM
from moefast.models.causal_moe.model import CausalMoE
from moefast.models.graphmetro.model import GraphMETRO
from moefast.models.method import Method

_BUILT_IN: dict[str, type[Method]] = {
    "causal-moe": CausalMoE,
    "graphmetro": GraphMETRO,
    "erm": ERM,
    "erm-aug": erm_aug.AugmentedERM,
    "ensemble": ensemble.Ensemble,
    "irm": irm.IRM,
    "vrex": vrex.VREx,
    "groupdro": groupdro.GroupDRO,
    "dann": dann.DANN,
    "coral": coral.CORAL,
    "mixup": mixup.Mixup,
    "dir": dir.DIR,
    "gsat": gsat.GSAT,
    "ciga": ciga.CIGA,
    "leci": leci.LECI,
    "gala": gala.GALA,
    "aia": aia.AIA,
    "lirs": lirs.LIRS,
    "uil": uil.UIL,
    "srgnn": srgnn.SRGNN,
    "eerm": eerm.EERM,
    "forest": forest.Forest,
}
METHODS = Registry("method", _BUILT_IN)
DEFAULT_METHODS = {"graph": "causal-moe", "node": "graphmetro"}
GRAPH_INPUT_METHODS = ("causal-moe", "erm", "ensemble", "forest")  # those that read `graph_attr`

__all__ = ["ERM", "CausalMoE", "GraphMETRO", "Method", "register_method"]


class UnfitMethod(ValueError):
    """The method cannot train on this data."""


def register_method(name: str, method: type[Method]) -> None:
    """Make a subclass of `ERM` known to `fit`, `load_run` and the commands of this process.

    Registering a name again replaces it.

    Example:
        >>> class SmallLogits(moefast.ERM):
        ...     def penalty(self, seen):
        ...         return 0.01 * seen.logits.square().mean()
        >>> moefast.register_method("small-logits", SmallLogits)
    """
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise TypeError(f"method must be a subclass of moefast.ERM, got {method!r}")
    if get_annotations(method.Config) and "__dataclass_fields__" not in vars(method.Config):
        raise TypeError(f"the Config of {name} needs the decorator @dataclass(frozen=True)")
    METHODS.add(name, method)


def check_graph_inputs(name: str, channels: int) -> None:
    if channels and name not in GRAPH_INPUT_METHODS:
        raise UnfitMethod(
            f"{name} reads neither --features nor --molecule-features; choose from "
            + ", ".join(GRAPH_INPUT_METHODS)
        )
    if not channels and name == "forest":
        raise UnfitMethod("forest reads no graph: it needs molecules' features, or --features")


def check_fit(name: str, level: str, task: str | None = None, environments: int = 2) -> None:
    def fits(method: type[Method]) -> bool:
        return level in method.levels and task in (None, *method.tasks)

    check_choice("method", name, METHODS)
    if not fits(METHODS[name]):
        others = ", ".join(each for each, method in METHODS.items() if fits(method))
        what = f"{level} tasks" if level not in METHODS[name].levels else task
        raise UnfitMethod(f"{name} does not fit {what}; choose from {others}")
    if METHODS[name].needs_environments and environments < 2:
        raise UnfitMethod(
            f"{name} needs environment labels, and the training data has none. For your own data, "
            "name their column with --environment, or let a --split other than random make them"
        )
