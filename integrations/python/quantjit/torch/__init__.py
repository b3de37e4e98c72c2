"""Quantized operations and modules for PyTorch, on the CPU and on CUDA devices."""

from quantjit.torch.functional import (
    dequantize,
    embedding,
    gated,
    linear,
    mixture_of_experts,
    mxfp8_weight,
    narrow,
    pack,
    quantize_mxfp8,
    to,
    unpack,
)
from quantjit.torch.loading import load_gguf
from quantjit.torch.modules import Embedding, Experts, Linear, Quantized
from quantjit.torch.parallel import ColumnParallelLinear, RowParallelLinear
from quantjit.weight import Weight

__all__ = [
    "ColumnParallelLinear",
    "Embedding",
    "Experts",
    "Linear",
    "Quantized",
    "RowParallelLinear",
    "Weight",
    "dequantize",
    "embedding",
    "gated",
    "linear",
    "load_gguf",
    "mixture_of_experts",
    "mxfp8_weight",
    "narrow",
    "pack",
    "quantize_mxfp8",
    "to",
    "unpack",
]
