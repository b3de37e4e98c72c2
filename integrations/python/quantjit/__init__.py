"""Quantized matmul kernels, written at run time. The operations are in `quantjit.numpy` and `quantjit.torch`."""

from quantjit import _capi
from quantjit._capi import Error
from quantjit._library import describe

__version__: str = _capi.version().decode()
__all__ = ["Error", "__version__", "describe"]
