"""Any PyG module as the encoder of a method, fused by `accelerate`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from moefast.common.checks import check_shape
from moefast.common.log import logger
from moefast.nn.backbones import BACKBONES, Backbone, Shape
from moefast.nn.linear import GroupedEmbedding
from moefast.ops.plan import GraphPlan, derived, edge_index_of, node_graphs

Builder = Callable[..., nn.Module]
_SIZES = ("in_channels", "hidden_channels", "num_layers", "dropout")


def register_backbone(name: str, build: Callable[..., nn.Module]) -> None:
    """Make a PyG module known as `--backbone NAME`. Registering a name again replaces it.

    Args:
        build: a class or a function that takes the keywords `in_channels`, `hidden_channels`,
            `num_layers` and `dropout`. Its module maps `(x, edge_index)` to [N, hidden_channels].
            If `build` names `edge_dim`, the module also gets any `edge_attr`, and if its
            `forward` names `batch`, that too.

    Example:
        >>> from torch_geometric.nn import GraphSAGE
        >>> moefast.register_backbone("sage", GraphSAGE)
        >>> model = moefast.ERM(7, num_classes=2, backbone="sage")
    """
    try:
        edges = {"edge_dim": None} if _names(build, "edge_dim") else {}
        inspect.signature(build).bind(**dict.fromkeys(_SIZES) | edges)
    except TypeError as error:
        wanted = f"a class or a function that takes {', '.join(_SIZES)}"
        raise TypeError(f"build must be {wanted}: {error}") from error
    if isinstance(build, nn.Module):
        raise TypeError("build must make a new module for each seed: pass its class, or a function")
    BACKBONES.add(name, partial(OwnBackbone, name, build))


def is_own(backbone: str) -> bool:
    return backbone not in BACKBONES.reserved


def reads_edge_features(backbone: str) -> bool:
    if not is_own(backbone):
        return backbone.startswith("gin")
    make: Any = BACKBONES[backbone]
    return _names(make.args[1], "edge_dim")


def _names(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


class OwnBackbone(Backbone):
    """A module for each expert. Categorical features reach it as embeddings."""

    def __init__(self, name: str, build: Builder, shape: Shape) -> None:
        super().__init__(shape)
        self.name, self.width, self.has_reported = name, shape.width, False
        self.edge_embedding, edge_dim = None, shape.edge_channels
        if edge_dim is not None and not isinstance(edge_dim, int):
            self.edge_embedding = GroupedEmbedding(shape.experts, edge_dim, shape.width)
            edge_dim = shape.width
        values = self.widths[0], shape.width, shape.layers, shape.dropout
        sizes: dict[str, Any] = dict(zip(_SIZES, values, strict=True))
        sizes |= {"edge_dim": edge_dim} if _names(build, "edge_dim") else {}
        with torch.device("cpu"):  # a run first builds on "meta", where users' code may not work
            modules = [build(**sizes) for _ in range(shape.experts)]
        self.experts = nn.ModuleList(_prepared(name, each, shape.normalises) for each in modules)
        self.takes_batch = _names(modules[0].forward, "batch")

    def forward(
        self,
        x: Tensor,
        plan: GraphPlan,
        edge_attr: Tensor | None = None,
        edge_weight: Tensor | None = None,
        experts: int | None = None,
    ) -> Tensor:
        edge_index = derived(plan, "edge index", lambda: edge_index_of(plan))
        h, shared = self.embedded(x), {}
        if self.takes_batch:
            shared["batch"] = node_graphs(plan).long()
        if edge_attr is not None:
            edge_attr = (self.edge_embedding or nn.Identity())(edge_attr[None])
        results = []
        for k, module in enumerate(list(self.experts)[:experts]):
            edges = {} if edge_attr is None else {"edge_attr": _of_expert(edge_attr, k)}
            mask = None if edge_weight is None else _of_expert(edge_weight, k)
            with self._masked(module, mask, edge_index):
                results.append(module(_of_expert(h, k), edge_index, **edges, **shared))
            check_shape(
                f"the result of the backbone {self.name}", results[k], (x.size(0), self.width)
            )
        if self.training and not self.has_reported:
            self._report()
        return torch.stack(results)

    def first_expert(self, *arguments: Any) -> Tensor:
        return self(*arguments, experts=1)

    @contextmanager
    def _masked(self, module: nn.Module, mask: Tensor | None, edges: Tensor) -> Iterator[None]:
        if mask is None:
            yield
            return
        from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
        from torch_geometric.nn import MessagePassing

        if not any(isinstance(part, MessagePassing) for part in module.modules()):
            raise ValueError(
                f"this method weights the edges, so the backbone {self.name} must pass its "
                "messages in subclasses of PyG's MessagePassing"
            )
        set_masks(module, mask, edges, apply_sigmoid=False)
        try:
            yield
        finally:
            clear_masks(module)

    def _report(self) -> None:
        from moefast.swap import acceleration_report

        verdict = str(acceleration_report(self.experts[0])).partition("\n\n")[0]
        logger.info(f"backbone {self.name}: {' '.join(verdict.split())}")
        self.has_reported = True


def _of_expert(values: Tensor, k: int) -> Tensor:
    return values[k if len(values) > 1 else 0]


def _prepared(name: str, module: Any, normalises: bool) -> nn.Module:
    from moefast.swap import accelerate
    from moefast.swap.records import record_of

    if not isinstance(module, nn.Module):
        raise TypeError(f"the backbone {name} must be a module, got {type(module).__name__}")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise ValueError(f"the backbone {name} has lazy layers: give each its sizes, and no -1")
    for path, part in [] if normalises else list(module.named_modules(remove_duplicate=False)):
        if isinstance(part, _BatchNorm):
            module.set_submodule(path, nn.Identity())
    record_of(accelerate(module)).warns = False  # `_report` says it, and only in training
    return module
