"""The operations on torch tensors, on the CPU or a CUDA device."""

import warnings
from typing import Any

import torch
from torch import Tensor

from quantjit._calls import DType, Matmul
from quantjit._operations import Operations
from quantjit.torch import _ops
from quantjit.torch._launcher import launcher
from quantjit.weight import Weight


def _is_watched(x: Tensor) -> bool:
    """Whether a compiler, tracer, transform, mode or subclass must see this call as an operator."""
    return bool(
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _needs_gradient(call: Matmul[Tensor]) -> bool:
    x, _, bias, _, _, slot_weights, _, _, _, _, up_bias = call
    return (
        x.requires_grad
        or (bias is not None and bias.requires_grad)
        or (up_bias is not None and up_bias.requires_grad)
        or (slot_weights is not None and slot_weights.requires_grad)
    )


class _Operations(Operations[Tensor]):
    def _matmul(self, call: Matmul[Tensor]) -> Tensor:
        # Going through the dispatcher and back to Python costs several times what the launch does.
        if _is_watched(call.x) or (torch.is_grad_enabled() and _needs_gradient(call)):
            y: Tensor = _ops.matmul(*_ops.flatten(call))
            return y
        return launcher.matmul(call)

    def _decode(self, weight: Weight[Tensor], rows: Tensor | None, dtype: DType) -> Tensor:
        if rows is None or _is_watched(rows):
            y: Tensor = _ops.dequantize(rows, dtype, *weight)
            return y
        return launcher.decode(weight, rows, dtype)

    def _quantize(self, x: Tensor, tiled: bool) -> tuple[Tensor, Tensor]:
        both: tuple[Tensor, Tensor] = (_ops.quantize_mxfp8 if _is_watched(x) else launcher.quantize)(x, tiled)
        return both

    def _result_type(self, dtype: DType, x: Tensor | None) -> DType:
        if dtype is not None or x is None:
            return dtype or torch.float32
        # Kernels read any of the float types, so autocast has only the result's to choose.
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            return torch.get_autocast_dtype(x.device.type)
        return x.dtype


_operations = _Operations(launcher)
linear = _operations.linear
gated = _operations.gated
mixture_of_experts = _operations.mixture_of_experts
embedding = _operations.embedding
dequantize = _operations.dequantize
quantize_mxfp8 = _operations.quantize_mxfp8
mxfp8_weight = _operations.mxfp8_weight
narrow = _operations.narrow
pack = _operations.pack
unpack = _operations.unpack


def gains_by_packing(device: torch.device) -> bool:
    """The CPU reads GGUF bytes at full speed, and so can leave them in a mapped file."""
    return device.type == "cuda"


def as_tensor(data: object) -> Tensor:
    """Shares an array's memory. That of a mapped file may be read-only, which suits bytes that nothing writes."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.as_tensor(data)


def to(weight: Weight[Any], device: torch.device | str | int) -> Weight[Tensor]:
    """A weight of tensors or NumPy arrays on `device`, packed if that is a GPU."""
    data, format, shape, multiplier = unpack(weight)
    data = as_tensor(data).to(device)
    moved = Weight(data, format, shape, None if multiplier is None else torch.as_tensor(multiplier, device=device))
    return pack(moved) if gains_by_packing(data.device) else moved
