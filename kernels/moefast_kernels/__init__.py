"""moefast's Triton kernels. Private: call them through `moefast.ops`.

Each launcher has the name and the arguments of its C++ twin, results last. Sums accumulate in
float32 in a fixed order, without atomics. The numbers of nodes and edges are run-time arguments
that nothing is specialised or tuned on, so a new batch never compiles.
"""

from collections.abc import Callable

from moefast_kernels import (
    activate,
    aggregate,
    edge_mask,
    entmax,
    linear,
    mask_stats,
    moments,
    pool,
)

KERNELS: dict[str, Callable[..., None]] = {
    "edge_noise": edge_mask.edge_noise,
    "moments": moments.moments,
    **{
        name + direction: getattr(module, name + direction)
        for module in (activate, aggregate, edge_mask, entmax, linear, mask_stats, pool)
        for name in [module.__name__.rpartition(".")[2]]
        for direction in ("", "_backward")
    },
}
