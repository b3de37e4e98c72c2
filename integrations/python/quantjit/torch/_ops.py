"""The launches as `torch.library` operators, which is how compilers, autograd and tensor subclasses see them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from quantjit._calls import Matmul, decoded_shape, quantized_shapes
from quantjit.torch import _gradients
from quantjit.torch._launcher import launcher
from quantjit.weight import Weight

Flat: TypeAlias = Any  # what a schema can hold
Context: TypeAlias = Any

_WEIGHT = "Tensor{0} {1}, str{0} {1}_format, SymInt[]{0} {1}_shape, Tensor? {1}_multiplier"
_PLAIN, _UP = _WEIGHT.format("", "weight"), _WEIGHT.format("?", "up")
_DEVICES = ("cpu", "cuda")


def flatten(call: Matmul[Tensor]) -> tuple[Flat, ...]:
    x, weight, bias, dtype, ids, slot_weights, x_scales, activation, clamp, up, up_bias = call
    others = (None,) * 4 if up is None else up
    return (x, bias, up_bias, slot_weights, ids, x_scales, dtype, activation, clamp, *weight, *others)


def _weight(data: Tensor, format: str, shape: Sequence[int], multiplier: Tensor | None) -> Weight[Tensor]:
    return Weight(data, format, tuple(shape), multiplier)


def _unflatten(flat: Sequence[Flat]) -> Matmul[Tensor]:
    x, bias, up_bias, slot_weights, ids, x_scales, dtype, activation, clamp, *weights = flat
    weight, up = _weight(*weights[:4]), None if weights[4] is None else _weight(*weights[4:])
    return Matmul(x, weight, bias, dtype, ids, slot_weights, x_scales, activation, clamp, up, up_bias)


@torch.library.custom_op(
    "quantjit::matmul",
    mutates_args=(),
    device_types=_DEVICES,
    schema="(Tensor x, Tensor? bias, Tensor? up_bias, Tensor? slot_weights, Tensor? ids, Tensor? x_scales, "
    f"ScalarType dtype, str? activation, float[]? clamp, {_PLAIN}, {_UP}) -> Tensor",
)
def matmul(*flat: Flat) -> Tensor:
    return launcher.matmul(_unflatten(flat))


@matmul.register_fake
def _(*flat: Flat) -> Tensor:
    call = _unflatten(flat)
    return call.x.new_empty(call.result_shape(), dtype=call.dtype)


@torch.library.custom_op(
    "quantjit::matmul_transposed",
    mutates_args=(),
    device_types=_DEVICES,
    schema=f"(Tensor y, Tensor? ids, {_PLAIN}) -> Tensor",
)
def matmul_transposed(y: Tensor, ids: Tensor | None, *weight: Flat) -> Tensor:
    return _gradients.transposed(y, ids, _weight(*weight))


@matmul_transposed.register_fake
def _(y: Tensor, ids: Tensor | None, *weight: Flat) -> Tensor:
    return y.new_empty((*y.shape[:-1], _weight(*weight).shape[-1]), dtype=torch.float32)


@torch.library.custom_op(
    "quantjit::dequantize",
    mutates_args=(),
    device_types=_DEVICES,
    schema=f"(Tensor? rows, ScalarType dtype, {_PLAIN}) -> Tensor",
)
def dequantize(rows: Tensor | None, dtype: torch.dtype, *weight: Flat) -> Tensor:
    return launcher.decode(_weight(*weight), rows, dtype)


@dequantize.register_fake
def _(rows: Tensor | None, dtype: torch.dtype, *flat: Flat) -> Tensor:
    weight = _weight(*flat)
    return weight.data.new_empty(decoded_shape(weight, rows, dtype), dtype=dtype)


@torch.library.custom_op("quantjit::quantize_mxfp8", mutates_args=(), device_types=_DEVICES)
def quantize_mxfp8(x: Tensor, tiled: bool) -> tuple[Tensor, Tensor]:
    return launcher.quantize(x, tiled)


@quantize_mxfp8.register_fake
def _(x: Tensor, tiled: bool) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(shape, dtype=torch.uint8) for shape in quantized_shapes(x, tiled))


def _keep(ctx: Context, inputs: tuple[Flat, ...]) -> None:
    ctx.others = [None if isinstance(value, Tensor) else value for value in inputs]
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))


def _kept(ctx: Context) -> list[Flat]:
    return [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)]


def _save(ctx: Context, inputs: tuple[Flat, ...], output: Tensor) -> None:
    call = _unflatten(inputs)
    ctx.x_shape = call.x.shape
    if call.activation is None and call.slot_weights is None:
        inputs = (None, *inputs[1:])  # a plain matmul's gradients do not depend on x, so it may be freed
    _keep(ctx, inputs)


def _backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    if any(ctx.needs_input_grad[4:]):
        raise NotImplementedError("a weight's multiplier is a constant, and has no gradient")
    flat = _kept(ctx)
    found = _gradients.gradients(
        _unflatten(flat),
        grad,
        ctx.x_shape,
        ctx.needs_input_grad[:3],
        lambda call: matmul(*flatten(call)),
        lambda y, ids, weight: matmul_transposed(y, ids, *weight),
    )
    return (*found, *[None] * (len(flat) - len(found)))


def _save_transposed(ctx: Context, inputs: tuple[Flat, ...], output: Tensor) -> None:
    _keep(ctx, inputs[1:])


def _backward_transposed(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    ids, *weight = _kept(ctx)
    return matmul(*flatten(Matmul(grad, _weight(*weight), None, torch.float32, ids))), None, *[None] * len(weight)


matmul.register_autograd(_backward, setup_context=_save)
matmul_transposed.register_autograd(_backward_transposed, setup_context=_save_transposed)
