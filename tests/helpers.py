"""Random graphs, and the comparison of a back end with the reference."""

import pytest
import torch
from torch_geometric.data import Batch, Data, InMemoryDataset

from moefast import GraphPlan, use_backend
from moefast.data.graphs import Graphs

# A kernel may be this many times as far from float64 as PyTorch's own float32, which is counted
# as at least one rounding of the largest value.
ERROR_FACTOR = 5
EPSILON = torch.finfo(torch.float32).eps


def interpreting_only(cases, *chosen):
    """Parameters of which Triton's interpreter by default runs only the chosen ones."""
    slow = pytest.mark.slow_to_interpret
    return [case if case in chosen else pytest.param(case, marks=slow) for case in cases]


def random_edges(sizes, degree=2):
    """Unsorted edges within graphs of these sizes, with repeats and self-loops; and `batch`."""
    batch = torch.repeat_interleave(torch.tensor(sizes, dtype=torch.int64))
    parts = [torch.empty(2, 0, dtype=torch.int64)]
    for graph, size in enumerate(sizes):
        if size > 1:
            parts.append(torch.randint(size, (2, degree * size)) + sum(sizes[:graph]))
    edge_index = torch.cat(parts, dim=1)
    return edge_index[:, torch.randperm(edge_index.size(1))], batch


def odd_graph(kind):
    """The arguments of GraphPlan for one of ODD_GRAPHS."""
    sizes = {"no nodes": [], "one node": [1], "empty graphs": [0, 4, 0, 1, 3, 0]}.get(kind)
    sizes = [7, 1, 12, 2, 9] if sizes is None else sizes
    edge_index, batch = random_edges(sizes)
    if kind == "no edges":
        edge_index = edge_index[:, :0]
    elif kind == "self-loops":
        edge_index = edge_index[[0, 0]]
    elif kind == "repeated":
        edge_index = edge_index[:, :5].repeat(1, 4)
    elif kind == "int32":
        edge_index, batch = edge_index.int(), batch.int()
    elif kind == "strided":
        edge_index, batch = strided(edge_index), strided(batch)
    elif kind == "hub":
        edge_index, batch = random_edges(sizes := [150, 3])
        edge_index[1, batch[edge_index[0]] == 0] = 5
    return edge_index, len(batch), batch, len(sizes)


ODD_GRAPHS = [
    "unsorted",
    "no edges",
    "no nodes",
    "one node",
    "empty graphs",
    "self-loops",
    "repeated",
    "int32",
    "strided",
    "hub",
]


def plan_on(device, graph):
    return GraphPlan(*(x.to(device) if torch.is_tensor(x) else x for x in graph))


def strided(tensor):
    """The same values, not contiguous."""
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def random_graphs(in_channels, edge_channels=None, sizes=(6, 9, 1, 12, 2, 7, 5)):
    def features(rows, channels):
        if isinstance(channels, int):
            return torch.randn(rows, channels)
        return torch.stack([torch.randint(size, (rows,)) for size in channels], dim=1)

    graphs = []
    for size in sizes:
        edge_index = random_edges([size], degree=1)[0]
        edge_index = torch.cat([edge_index, edge_index.flip(0)], dim=1)
        data = Data(x=features(size, in_channels), edge_index=edge_index)
        data.y, data.env_id = torch.randint(3, (1,)), torch.randint(2, (1,))
        if edge_channels is not None:
            data.edge_attr = features(edge_index.size(1), edge_channels)
        graphs.append(data)
    return graphs


def random_batch(*args, **kwargs):
    return Batch.from_data_list(random_graphs(*args, **kwargs))


def graphs_from(data_list):
    data, slices = InMemoryDataset.collate(data_list)
    ptr = slices["x"], slices["edge_index"]
    return Graphs(data.x, data.edge_index, *ptr, data.y, data.edge_attr, env_id=data.env_id)


def assert_as_exact(name, got, single, double, floor=0.0):
    """`got` is about as close to the float64 result as PyTorch's float32 one."""
    assert got.shape == double.shape, name
    if double.numel():
        scale = max(double.abs().max().item(), floor)
        allowed = ERROR_FACTOR * max((single - double).abs().max().item(), EPSILON * scale)
        error = (got.cpu() - double).abs().max().item()
        assert error <= allowed, f"{name}: off by {error:.2e}, more than {allowed:.2e}"


def values_and_gradients(function, inputs, graph, device, dtype):
    leaves = [None if x is None else x.to(device, dtype).detach().requires_grad_() for x in inputs]
    outputs = function(*leaves) if graph is None else function(plan_on(device, graph), *leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(out.shape, generator=generator).to(out) for out in outputs]
    wanted = {f"gradient {i}": x for i, x in enumerate(leaves) if x is not None}
    gradients = torch.autograd.grad(outputs, list(wanted.values()), weights, materialize_grads=True)
    results = {f"output {i}": out.detach() for i, out in enumerate(outputs)}
    return results | dict(zip(wanted, gradients, strict=True))


def assert_matches_reference(device, function, *inputs, graph=None):
    """Compare `function([plan,] *inputs)` and all its gradients on the current back end.

    The inputs are of order one, so a result that cancels to nearly nothing is judged on that scale.
    """
    got = values_and_gradients(function, inputs, graph, device, torch.float32)
    with use_backend("reference"):
        single = values_and_gradients(function, inputs, graph, "cpu", torch.float32)
        double = values_and_gradients(function, inputs, graph, "cpu", torch.float64)
    for name in double:
        assert_as_exact(name, got[name], single[name], double[name], floor=1.0)
