"""Launches on torch's tensors: with its allocator, and in its current stream."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from quantjit._calls import DType, Shape
from quantjit._launches import Launcher

Device: TypeAlias = Any  # a torch.device


class TorchLauncher(Launcher[Tensor]):
    uint8, int32, float32 = torch.uint8, torch.int32, torch.float32

    def empty(self, shape: Shape, dtype: DType, device: Device) -> Tensor:
        return torch.empty(size=shape, dtype=dtype, device=device)  # naming `size` spares torch a failed parse

    address = staticmethod(Tensor.data_ptr)  # type: ignore[assignment]

    def dense(self, array: Tensor, dtype: DType) -> Tensor:
        return array if array.dtype is dtype and array.is_contiguous() else array.to(dtype).contiguous()

    def stream(self, device: Device) -> int:
        # This is how Triton and Inductor ask. torch.cuda.current_stream builds an object, which takes microseconds.
        index = device.index
        return 0 if index is None else torch._C._cuda_getCurrentRawStream(index)

    def wait(self, device: Device) -> None:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()


launcher = TorchLauncher()
