"""The classes that `accelerate` puts ahead of a module's own. They add methods, and no state."""

from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import MLP, Aggregation, GCNConv, GINConv, GINEConv, GraphConv, SAGEConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.nn.models.basic_gnn import BasicGNN
from torch_geometric.utils import scatter

from moefast._checks import INDEX_TYPES
from moefast.nn import functional
from moefast.nn.pyg import convs, layers
from moefast.nn.pyg.chain import Dropout, inner_steps, run_steps
from moefast.nn.pyg.convs import Edges
from moefast.nn.pyg.layers import Rows, Single, shape_of
from moefast.nn.pyg.model import run_model
from moefast.nn.pyg.stock import (
    REDUCTIONS,
    input_obstacle,
    intercepted,
    message_obstacle,
    stock_type,
    tensor_obstacle,
    warn_unfused,
)
from moefast.ops import entmax
from moefast.ops._activate import Activation
from moefast.ops._backend import Backend, backend_for
from moefast.swap.plans import plan_for

TOO_SMALL = "the input is too small to gain"
# Below these sizes the original is faster, since it costs less to call.
FEWEST_MESSAGE_VALUES = 1 << 19
NARROWEST_MESSAGE = 8
FEWEST_CHAIN_VALUES = 1 << 17
FEWEST_BISECTIONS = 24  # fewer leave the package's answer short of float32's precision

# Each module's last call: its back end, or why it ran as before.
last_calls: WeakKeyDictionary[nn.Module, Backend | str] = WeakKeyDictionary()
_SINGLE = Single()


class Swapped(nn.Module):
    _stock_type: ClassVar[type]

    def _own_obstacle(self) -> str:
        """Why this module, as it is set up, runs as before on any input."""
        return ""

    def _fuses(self, x: Any, obstacle: str) -> bool:
        """Note how this call runs, for the report."""
        if torch.compiler.is_compiling():
            return not obstacle
        if obstacle and obstacle != TOO_SMALL:
            warn_unfused(type(self).__name__, obstacle)
        last_calls[self] = obstacle or backend_for(x.x if isinstance(x, Activation) else x)
        return not obstacle

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        from moefast.swap import blank_module

        return blank_module, (self._stock_type,), self.__getstate__()


class SwappedConv(Swapped):
    def _own_obstacle(self) -> str:
        return message_obstacle(self)

    def _takes(self, x: Any, edge_index: Any, size: Any = None, **edge_values: Any) -> bool:
        obstacle = "" if isinstance(x, Activation) else input_obstacle(x)
        if not obstacle and size is not None:
            obstacle = "the input is bipartite"
        obstacle = (
            obstacle or self._own_obstacle() or self._edge_obstacle(x, edge_index, edge_values)
        )
        return self._fuses(x, obstacle)

    def _gains(self: Any, x: Any, edge_index: Any, size: Any = None, **edge_values: Any) -> bool:
        if type(x) is Tensor and x.dim() == 2:
            width = self.out_channels if isinstance(self, GCNConv) else x.size(1)
            if _too_few_messages(x, edge_index, width):
                return self._fuses(x, TOO_SMALL)
        return self._takes(x, edge_index, size, **edge_values)

    def aggregate(
        self: Any, inputs: Tensor, index: Tensor, ptr: Any = None, dim_size: Any = None
    ) -> Tensor:
        """PyG's scatter without the calls around it, which pays for this class's own checks."""
        module = self._modules.get("aggr_module")
        reduce = REDUCTIONS.get(stock_type(module))
        if reduce is None or ptr is not None or intercepted(module):
            return super().aggregate(inputs, index, ptr, dim_size)  # type: ignore[misc]
        return scatter(inputs, index, self.node_dim, dim_size, reduce.removeprefix("scatter "))

    def _edge_obstacle(self: Any, x: Rows, edge_index: Any, edge_values: dict[str, Any]) -> str:
        if type(edge_index) not in (Tensor, EdgeIndex) or edge_index.layout != torch.strided:
            return "the edges are a sparse matrix"
        if edge_index.dtype not in INDEX_TYPES or edge_index.dim() != 2:
            return "edge_index is no int64 or int32 matrix"
        if self._explain and (obstacle := tensor_obstacle(self._edge_mask, "the edge mask")):
            return obstacle
        if (weight := edge_values.get("edge_weight")) is not None:
            if obstacle := tensor_obstacle(weight, "edge_weight"):
                return obstacle
            if weight.numel() != edge_index.size(1):
                return "edge_weight is not one number for each edge"
        return ""

    def _convolve(self, x: Rows, edges: Edges) -> Rows:
        raise NotImplementedError

    def _run(self, x: Tensor, edge_index: Tensor, *edge_values: Tensor | None) -> Tensor:
        edges = Edges(plan_for(_plain(edge_index), x.size(0)), *edge_values)
        return _SINGLE.written(self._convolve(x, edges))


class SwappedGINConv(SwappedConv, GINConv):
    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        if self._gains(x, edge_index, size):
            return self._run(x, edge_index)
        return super().forward(x, edge_index, size)

    def _convolve(self, x: Rows, edges: Edges) -> Rows:
        return convs.gin(_SINGLE, self, x, edges)


class SwappedGINEConv(SwappedConv, GINEConv):
    def forward(self, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None) -> Tensor:
        if self._gains(x, edge_index, size, edge_attr=edge_attr):
            return self._run(x, edge_index, None, edge_attr)
        return super().forward(x, edge_index, edge_attr, size)

    def _edge_obstacle(self: Any, x: Rows, edge_index: Any, edge_values: dict[str, Any]) -> str:
        attr: Any = edge_values.get("edge_attr")
        obstacle = super()._edge_obstacle(x, edge_index, edge_values)
        if obstacle := obstacle or tensor_obstacle(attr, "edge_attr"):
            return obstacle
        if attr.dim() != 2 or attr.size(0) != edge_index.size(1):
            return "edge_attr is not one row for each edge"
        width = attr.size(1) if self.lin is None else getattr(self.lin, "out_channels", None)
        return (
            "" if width == shape_of(x)[-1] else "the edges' features are not as wide as the nodes'"
        )

    def _convolve(self, x: Rows, edges: Edges) -> Rows:
        return convs.gine(_SINGLE, self, x, edges)


class SwappedGCNConv(SwappedConv, GCNConv):
    _cached_edge_index: Any

    def forward(self, x: Any, edge_index: Any, edge_weight: Any = None) -> Tensor:
        if self._gains(x, edge_index, edge_weight=edge_weight):
            return self._run(x, edge_index, edge_weight)
        return super().forward(x, edge_index, edge_weight)

    def _convolve(self, x: Rows, edges: Edges) -> Rows:
        nodes = edges.plan.num_nodes
        if self.normalize and self.cached and self._cached_edge_index is None:
            options = self.improved, self.add_self_loops, self.flow, torch.float32
            graph = convs.edge_index_of(edges.plan), edges.weight, nodes
            self._cached_edge_index = gcn_norm(*graph, *options)
        if not self.normalize or self._cached_edge_index is None:
            return convs.gcn(_SINGLE, self, x, edges)
        edge_index, weight = self._cached_edge_index
        edges = Edges(plan_for(_plain(edge_index), nodes), weight)
        return convs.gcn(_SINGLE, self, x, edges, normalised=True)


class SwappedGraphConv(SwappedConv, GraphConv):
    def forward(self, x: Any, edge_index: Any, edge_weight: Any = None, size: Any = None) -> Tensor:
        if self._gains(x, edge_index, size, edge_weight=edge_weight):
            return self._run(x, edge_index, edge_weight)
        return super().forward(x, edge_index, edge_weight, size)

    def _convolve(self, x: Rows, edges: Edges) -> Rows:
        return convs.graph_conv(_SINGLE, self, x, edges)


class SwappedSAGEConv(SwappedConv, SAGEConv):
    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        if self._gains(x, edge_index, size):
            return self._run(x, edge_index)
        return super().forward(x, edge_index, size)

    def _convolve(self, x: Rows, edges: Edges) -> Rows:
        return convs.sage(_SINGLE, self, x, edges)


class SwappedModel(Swapped, BasicGNN):
    hidden_channels: int

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_weight: Any = None,
        edge_attr: Any = None,
        batch: Any = None,
        batch_size: Any = None,
        num_sampled_nodes_per_hop: Any = None,
        num_sampled_edges_per_hop: Any = None,
    ) -> Tensor:
        trims = "" if num_sampled_nodes_per_hop is None else "it trims a sampled neighbourhood"
        small = _too_few_messages(x, edge_index, self.hidden_channels)
        if not self._fuses(x, TOO_SMALL if small else input_obstacle(x) or trims):
            sampled = num_sampled_nodes_per_hop, num_sampled_edges_per_hop
            return super().forward(
                x, edge_index, edge_weight, edge_attr, batch, batch_size, *sampled
            )
        values = {}
        if self.supports_edge_weight:
            values["edge_weight"] = edge_weight
        if self.supports_edge_attr:
            values["edge_attr"] = edge_attr
        shared: list[Edges] = []

        def convolve(conv: nn.Module, h: Rows) -> Rows:
            if (
                isinstance(conv, SwappedConv)
                and not intercepted(conv)
                and conv._takes(h, edge_index, **values)
            ):
                if not shared:
                    plan = plan_for(_plain(edge_index), x.size(0))
                    shared.append(Edges(plan, values.get("edge_weight"), values.get("edge_attr")))
                return conv._convolve(h, shared[0])
            shared.clear()  # other code may change the edges
            return conv(_SINGLE.written(h), edge_index, **values)

        return run_model(_SINGLE, self, x, convolve, batch, batch_size)


class SwappedChain(Swapped):
    def _width(self) -> int:
        """That of the first layer, as a guess that is quick to make."""
        raise NotImplementedError

    def _steps(self, x: Any) -> list[Any] | None:
        """The layers, if this call is fused."""
        if (
            type(x) is Tensor
            and x.dim() == 2
            and not torch.compiler.is_compiling()
            and x.size(0) * max(x.size(1), self._width()) < FEWEST_CHAIN_VALUES
        ):
            self._fuses(x, TOO_SMALL)
            return None
        if not (obstacle := input_obstacle(x) or self._own_obstacle()):
            steps = inner_steps(self)
            if steps and getattr(steps[0], "inplace", False):
                obstacle = "it changes its input in place"
        return steps if self._fuses(x, obstacle) else None


class SwappedSequential(SwappedChain, nn.Sequential):
    def _width(self) -> int:
        return vars(next(iter(self._modules.values()), self)).get("out_features", 0)

    def forward(self, input: Any) -> Any:
        if (steps := self._steps(input)) is None:
            return super().forward(input)
        return _SINGLE.written(run_steps(_SINGLE, steps, input))


class SwappedMLP(SwappedChain, MLP):
    channel_list: list[int]

    def _width(self) -> int:
        return self.channel_list[1]

    def _own_obstacle(self) -> str:
        return "its norm needs the batch" if self.supports_norm_batch else ""

    def forward(
        self, x: Any, batch: Any = None, batch_size: Any = None, return_emb: Any = None
    ) -> Any:
        if return_emb is not None:
            self._fuses(x, "it is asked for its embeddings")
        elif (steps := self._steps(x)) is not None:
            return _SINGLE.written(run_steps(_SINGLE, steps, x))
        return super().forward(x, batch, batch_size, return_emb)


class SwappedDropout(Swapped, nn.Dropout):
    def _own_obstacle(self) -> str:
        return "it changes its input in place" if self.inplace else ""

    def forward(self, input: Any) -> Any:
        if self.training and self.p:
            small = (
                type(input) is Tensor
                and not torch.compiler.is_compiling()
                and input.numel() < layers.FEWEST_DROPPED
            )
            if self._fuses(
                input, TOO_SMALL if small else input_obstacle(input) or self._own_obstacle()
            ):
                return run_steps(_SINGLE, [Dropout(self.p)], input)
        return super().forward(input)


class SwappedAggregation(Swapped, Aggregation):
    @property
    def _reduce(self) -> str:
        return next(name for base, name in REDUCTIONS.items() if issubclass(self._stock_type, base))

    def forward(
        self, x: Any, index: Any = None, ptr: Any = None, dim_size: Any = None, dim: int = -2
    ) -> Tensor:
        reduce = self._reduce
        if functional.too_small_to_scatter(x, dim, reduce):
            obstacle = TOO_SMALL
        elif index is None or (ptr is not None and self._deterministic):
            obstacle = "it reduces by ptr"
        else:
            obstacle = functional.scatter_obstacle(x, index, dim)
        if not self._fuses(x, obstacle):
            return self._stock_type.forward(self, x, index, ptr, dim_size, dim)  # type: ignore[attr-defined]
        return functional.scatter(x, index, dim_size, reduce, dim)


class SwappedEntmax(Swapped):
    """For the entmax package's modules, of which only `EntmaxBisect` has its own alpha."""

    alpha: Any
    dim: int

    def _own_obstacle(self) -> str:
        if not isinstance(self.alpha, (int, float)) or self.alpha < 1:
            return "alpha is a tensor, or below 1"
        if (getattr(self, "n_iter", None) or FEWEST_BISECTIONS) < FEWEST_BISECTIONS:
            return "n_iter stops it early"
        return ""

    def forward(self, X: Any) -> Tensor:
        if self._fuses(X, input_obstacle(X, matrix=False) or self._own_obstacle()):
            return entmax(X, self.alpha, self.dim)
        return super().forward(X)


class SwappedEntmax15(SwappedEntmax):
    alpha = 1.5


class SwappedSparsemax(SwappedEntmax):
    alpha = 2.0


def _too_few_messages(x: Any, edge_index: Any, width: int) -> bool:
    if torch.compiler.is_compiling() or not (
        isinstance(x, Tensor) and isinstance(edge_index, Tensor)
    ):
        return False
    values = (edge_index.numel() // 2 + x.size(0)) * width
    return values < FEWEST_MESSAGE_VALUES or width < NARROWEST_MESSAGE


def _plain(edge_index: Tensor) -> Tensor:
    return edge_index.as_tensor() if isinstance(edge_index, EdgeIndex) else edge_index
