"""The operations on torch tensors, on the CPU or a CUDA device."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from quantjit._calls import DType, Matmul
from quantjit._operations import Operations
from quantjit.torch import _ops
from quantjit.torch._launcher import launcher
from quantjit.weight import Weight

_ORDINARY = (Tensor, nn.Parameter)  # a subclass may have no address to launch on


def _needs_operator(x: Tensor, *others: Tensor | None) -> bool:
    """Whether a compiler, subclass, gradient, mode, transform or tracer must see this call."""
    if torch.compiler.is_compiling():
        return True
    for array in (x, *others):
        if array is None:
            continue
        if type(array) not in _ORDINARY:
            if not isinstance(array, Tensor):  # the dispatcher would refuse it too, by printing it whole
                raise TypeError(f"a {type(array).__name__} is no tensor; quantjit.torch.to takes a weight of NumPy's")
            return True
        if array.requires_grad and torch.is_grad_enabled():
            return True
    return bool(
        x.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def result_type(x: Tensor) -> torch.dtype:
    """Kernels read any of the float types, so autocast has only the result's to choose."""
    if torch._C._is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


class _Operations(Operations[Tensor]):
    def _matmul(self, call: Matmul[Tensor]) -> Tensor:
        if forward_ad._current_level >= 0:  # torch would take an operator's tangent to be zero
            raise NotImplementedError("a quantized matmul has no forward-mode derivative")
        x, weight, bias, _, ids, slot_weights, x_scales, _, _, up, up_bias = call
        # Going through the dispatcher and back to Python costs several times what the launch does.
        if _needs_operator(x, bias, up_bias, slot_weights, ids, x_scales, weight.multiplier, up and up.multiplier):
            y: Tensor = _ops.matmul(*_ops.flatten(call))
            return y
        return launcher.matmul(call)

    def _decode(self, weight: Weight[Tensor], rows: Tensor | None, dtype: DType) -> Tensor:
        if rows is None or _needs_operator(rows, weight.multiplier):
            y: Tensor = _ops.dequantize(rows, dtype, *weight)
            return y
        return launcher.decode(weight, rows, dtype)

    def _quantize(self, x: Tensor, tiled: bool) -> tuple[Tensor, Tensor]:
        both: tuple[Tensor, Tensor] = (_ops.quantize_mxfp8 if _needs_operator(x) else launcher.quantize)(x, tiled)
        return both

    def _result_type(self, dtype: DType, x: Tensor | None) -> DType:
        return dtype or (torch.float32 if x is None else result_type(x))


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
        return data if isinstance(data, Tensor) else torch.as_tensor(data, device="cpu")


def to(weight: Weight[Any], device: torch.device | str | int) -> Weight[Tensor]:
    """A weight of tensors or NumPy arrays on `device`, packed if that is a GPU."""
    data, format, shape, multiplier = unpack(weight)
    data = as_tensor(data).to(device)
    moved = Weight(data, format, shape, None if multiplier is None else as_tensor(multiplier).to(device))
    return pack(moved) if gains_by_packing(data.device) else moved
