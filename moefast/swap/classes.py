"""Which modules `accelerate` takes, and the class that each one gets."""

import sys
from functools import cache

from torch import nn
from torch_geometric.nn import (
    MLP,
    Aggregation,
    GATConv,
    GCNConv,
    GINConv,
    GINEConv,
    GraphConv,
    MessagePassing,
    SAGEConv,
)
from torch_geometric.nn.models.basic_gnn import BasicGNN

from moefast.nn.pyg.chain import inner_steps, is_relu
from moefast.nn.pyg.stock import REDUCTIONS, class_obstacle, stock_type
from moefast.swap import chains, convs, reductions

_SWAPS: dict[type, type] = {
    GINConv: convs.SwappedGINConv,
    GINEConv: convs.SwappedGINEConv,
    GCNConv: convs.SwappedGCNConv,
    GATConv: convs.SwappedGATConv,
    GraphConv: convs.SwappedGraphConv,
    SAGEConv: convs.SwappedSAGEConv,
    BasicGNN: convs.SwappedModel,
    MLP: chains.SwappedMLP,
    nn.Sequential: chains.SwappedSequential,
    nn.Dropout: chains.SwappedDropout,
    **dict.fromkeys(REDUCTIONS, reductions.SwappedAggregation),
}
_ENTMAX_SWAPS = {
    "EntmaxBisect": reductions.SwappedEntmax,
    "Entmax15": reductions.SwappedEntmax15,
    "Sparsemax": reductions.SwappedSparsemax,
    "SparsemaxBisect": reductions.SwappedSparsemax,
}


def why_left(module: nn.Module) -> str | None:
    """Why a module keeps its class: empty if it need not, None if nobody would expect a swap."""
    cls = stock_type(module)
    if (found := _find(cls)) is None:
        expected = isinstance(module, (MessagePassing, Aggregation)) or cls.__module__.startswith(
            "entmax."
        )
        return "no fused op computes it" if expected else None
    if obstacle := class_obstacle(cls, found[0]):
        return obstacle
    if "forward" in vars(module):
        return "it has its own forward"
    if isinstance(module, MLP) and not is_relu(module.act) and not any(module.dropout):
        return "it has neither a ReLU nor dropout"
    if isinstance(module, nn.Sequential) and not any(map(is_relu, inner_steps(module))):
        return None
    if isinstance(module, nn.Dropout) and not module.p:
        return None
    return ""


@cache
def swapped_class(cls: type) -> type:
    """A subclass under the same name, so that PyG reuses the code it generated for `cls`."""
    found = _find(cls)
    assert found is not None
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_stock_type": cls}
    return type(cls.__name__, (found[1], cls), names)


def _find(cls: type) -> tuple[type, type] | None:
    package = sys.modules.get("entmax")  # a model that uses it has imported it
    optional = {getattr(package, n): s for n, s in _ENTMAX_SWAPS.items() if hasattr(package, n)}
    return next((pair for pair in (_SWAPS | optional).items() if issubclass(cls, pair[0])), None)
