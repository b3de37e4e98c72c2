"""A GGUF model's tensors, mapped from its file or its numbered parts."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from quantjit.torch import functional
from quantjit.weight import FORMATS, Weight, byte_shape

_PLAIN_TYPES = {
    **{"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
}


class Stored(NamedTuple):
    data: Tensor  # flat bytes
    format: str
    shape: tuple[int, ...]
    multiplier: Tensor | None = None

    @staticmethod
    def from_values(values: Tensor) -> "Stored":
        format = next(name for name, dtype in _PLAIN_TYPES.items() if dtype == values.dtype)
        return Stored(values.contiguous().view(-1).view(torch.uint8), format, tuple(values.shape))

    def is_quantized_matrix(self) -> bool:
        """ComfyUI's files reshape some tensors so that blocks span rows, and no kernel can read those."""
        if self.format in _PLAIN_TYPES or len(self.shape) not in (2, 3):
            return False
        return self.shape[-1] % FORMATS[self.format].block_weights == 0

    def weight(self) -> Weight[Tensor]:
        return Weight(self.data.view(byte_shape(self.format, self.shape)), self.format, self.shape, self.multiplier)

    def values(self) -> Tensor:
        if self.format in _PLAIN_TYPES:
            values = self.data.view(_PLAIN_TYPES[self.format])
        else:
            blocks = self.data.view(-1, FORMATS[self.format].block_bytes)
            values = functional.dequantize(Weight.from_bytes(blocks, self.format))
        values = values.view(self.shape)
        return values if self.multiplier is None else values * self.multiplier.view(-1, *[1] * (len(self.shape) - 1))


class File(NamedTuple):
    path: Path
    tensors: dict[str, Stored]
    reader: gguf.GGUFReader  # of the first part, which has the metadata

    def field(self, name: str) -> Any:  # noqa: ANN401
        found = self.reader.get_field(name)
        return None if found is None else found.contents()


def _open(path: Path) -> gguf.GGUFReader:
    try:
        reader = gguf.GGUFReader(path, "c")  # copy on write, so that loading a checkpoint later leaves the file alone
    except (ValueError, IndexError) as error:
        raise ValueError(f"{path} is not a GGUF file, or is cut short: {error}") from error
    if reader.byte_order != "I":
        raise ValueError(f"{path} is big-endian")
    return reader


def read(path: Path) -> File:
    paths = [path]
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name):
        paths = [path.with_name(f"{split[1]}-{part + 1:05}-of-{split[2]}.gguf") for part in range(int(split[2]))]
    readers = [_open(part) for part in paths]
    file = File(path, {}, readers[0])
    for tensor in (tensor for reader in readers for tensor in reader.tensors):
        format = tensor.tensor_type.name
        if format not in FORMATS and format not in _PLAIN_TYPES:
            raise ValueError(f"{tensor.name} is {format}, for which there are no kernels")
        shape = tuple(file.field(f"comfy.gguf.orig_shape.{tensor.name}") or reversed(tensor.shape.tolist()))
        if math.prod(shape) != tensor.n_elements:
            raise ValueError(f"{tensor.name} has {tensor.n_elements} values, and its original shape is {list(shape)}")
        file.tensors[tensor.name] = Stored(torch.from_numpy(tensor.data.reshape(-1).view(np.uint8)), format, shape)
    return file
