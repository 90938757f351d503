"""What ops share: checking operands, allocating results, and registering with torch.library."""

import math
from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor

from moefast.ops import _backend

REDUCTIONS = ("sum", "mean", "max")
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_SMALLEST_POOLED = 1 << 15  # elements

_library = torch.library.Library("moefast", "DEF")


def choose_kernels(device: torch.device, **operands: Tensor | None) -> str:
    """Check that the operands agree in device and dtype, and pick their kernel table."""
    first_name, first = next(iter(operands.items()))
    assert first is not None
    for name, tensor in operands.items():
        if tensor is None:
            continue
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the other inputs are on {device}")
        if tensor.dtype not in _FLOAT_TYPES:
            raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}")
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got {tensor.layout}")
        if tensor.dtype != first.dtype and (
            torch.float64 in (tensor.dtype, first.dtype)
            or not torch.is_autocast_enabled(device.type)
        ):
            raise TypeError(f"{name} is {tensor.dtype}, but {first_name} is {first.dtype}")
    return _backend.kernels_for(first)


@overload
def widen(tensor: Tensor) -> Tensor: ...
@overload
def widen(tensor: Tensor | None) -> Tensor | None: ...
def widen(tensor: Tensor | None) -> Tensor | None:
    """Half precision is computed in float32."""
    return tensor.float() if tensor is not None and tensor.dtype.itemsize == 2 else tensor


@overload
def as_stored(tensor: Tensor, kernels: str) -> Tensor: ...
@overload
def as_stored(tensor: Tensor | None, kernels: str) -> Tensor | None: ...
def as_stored(tensor: Tensor | None, kernels: str) -> Tensor | None:
    """Node and edge features for a kernel. Those for GPUs read half precision themselves."""
    return tensor if kernels in _backend.GPU_KERNELS else widen(tensor)


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised result; large ones on the CPU come from the extension's pool."""
    dtype = dtype or like.dtype
    if (
        type(like) in (Tensor, torch.nn.Parameter)  # not a fake tensor
        and like.is_cpu
        and (size := math.prod(shape)) >= _SMALLEST_POOLED
        and _backend.native
        and not torch.are_deterministic_algorithms_enabled()  # that mode fills with NaN
    ):
        flat = torch.frombuffer(_backend.native.Buffer(size * dtype.itemsize), dtype=dtype)
        return like.new_empty(0, dtype=dtype).set_(flat.untyped_storage()).resize_(shape)
    return like.new_empty(shape, dtype=dtype)


class Op:
    """An operator of torch.library, with a short way in for eager calls.

    The autograd wrapper that the library generates walks the schema at every call. Eager calls
    therefore use a plain autograd.Function, and enter the dispatcher below autograd.
    """

    def __init__(self, name: str, allocate: Callable[..., Any], run: Callable[..., Any]) -> None:
        _library.define(name + torch.library.infer_schema(allocate, mutates_args=()))
        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"moefast::{name}", allocate, lib=_library)
        self.registered = self.with_gradient = getattr(torch.ops.moefast, name).default

    def __call__(self, *inputs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.registered(*inputs)
        if torch.is_grad_enabled():
            return self.with_gradient(*inputs)
        return self.without_gradient(*inputs)

    def without_gradient(self, *inputs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.registered(*inputs)


def kernel_op(allocate: Callable[..., Any]) -> Op:
    """Register the op `moefast::<name>` from the function `_<name>` that allocates its results.

    The first argument is the key of a kernel table, whose kernel of that name is called with the
    other arguments and then the results. An empty result stands for one that is not wanted.
    """
    name = allocate.__name__.removeprefix("_")

    def run(kernels: str, *inputs: Any) -> Any:
        results = allocate(kernels, *inputs)
        inputs = tuple([x.contiguous() if isinstance(x, Tensor) else x for x in inputs])
        outputs = results if isinstance(results, tuple) else (results,)
        kernel = _backend.kernel_table(kernels)[name]
        if outputs[0].is_cuda:
            with torch.cuda.device(outputs[0].device):  # kernels launch on the current device
                kernel(*inputs, *outputs)
        else:
            kernel(*inputs, *outputs)
        return results

    op = Op(name, allocate, run)
    if name.endswith("_backward"):
        torch.library.register_autograd(op.registered, _refuse_second_derivative, lib=_library)
    return op


def register_gradient(
    op: Op,
    backward: Callable[..., dict[int, Tensor]],
    keep: Callable[[tuple[Any, ...], Any], tuple[Any, ...]] = lambda inputs, _: inputs,
) -> None:
    """Make `op` differentiable.

    `keep(inputs, output)` picks what the backward pass needs. `backward(needed, grads, *kept)`
    returns gradients by the position of their input.
    """

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        kept = keep(inputs, output)
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in kept])
        ctx.constants = [None if isinstance(x, Tensor) else x for x in kept]

    def gradients(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        kept = (constant if tensor is None else tensor for tensor, constant in pairs)
        found = backward(ctx.needs_input_grad, grads, *kept)
        return tuple(found.get(i) if need else None for i, need in enumerate(ctx.needs_input_grad))

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = op.without_gradient(*inputs)
        setup_context(ctx, inputs, output)
        return output

    torch.library.register_autograd(
        op.registered, gradients, setup_context=setup_context, lib=_library
    )
    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    function: Any = type(f"Moefast_{op.registered._opname}", (torch.autograd.Function,), methods)
    op.with_gradient = function.apply


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError(
        "moefast's fused ops have no second derivative: run the forward pass under "
        "moefast.use_backend('reference')"
    )
