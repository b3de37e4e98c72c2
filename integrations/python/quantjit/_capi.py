"""quantjit.h for ctypes: where the library is, its structs and calls, and its statuses as exceptions."""

import ctypes
import os
import struct
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NoReturn

# A wheel holds an installed tree. The variable serves a build tree, or a library that the system has.
PATH = os.environ.get("QUANTJIT_LIBRARY") or str(Path(__file__).parent / "lib" / "libquantjit.so.0")

try:
    _library = ctypes.CDLL(PATH)
except OSError as error:
    raise ImportError(f"{error}; install quantjit with pip, or set QUANTJIT_LIBRARY to a libquantjit.so") from error

MATMUL, PACK, UNPACK, DEQUANTIZE, QUANTIZE = range(5)
F32, F16, BF16, MXFP8 = range(4)
NOT_GATED, SWIGLU, GEGLU, SWIGLU_CLAMPED = range(4)
TWO_WEIGHTS, MIXED_WEIGHTS, FUSED_WEIGHT = range(3)
CONSTANT_WEIGHTS, INPUT_PER_SLOT = 1, 2
ALIGNMENT = 16


class FormatInfo(ctypes.Structure):
    _fields_ = (("id", c_int32), ("name", c_char_p), ("block_weights", c_int32), ("block_bytes", c_int32))


class Setting(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


# These are packed whole for each call, which takes a fraction of the time that setting a Structure's fields does.
LIBRARY_OPTIONS = struct.Struct("NPNPPP")
PROBLEM = struct.Struct("NiiqqiiiPiiiiiiiiiiP")
MATMUL_ARGS = struct.Struct("NPPPqqqPfIPNiPPPPPPPPPPPP")
DEQUANTIZE_ARGS = struct.Struct("NPPqPqPP")
QUANTIZE_ARGS = struct.Struct("NPPPqqq")

Clamp = ctypes.c_float * 3
Sink = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, c_size_t)


class Error(RuntimeError):
    """The library could not do what was asked: there is no such device, no compiler, or the driver refused."""


def _declare(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:  # noqa: ANN401
    return ctypes.CFUNCTYPE(result, *arguments)((f"qj_{name}", _library))


def fail(status: int) -> NoReturn:
    invalid_argument, out_of_memory = 1, 6
    kind = {invalid_argument: ValueError, out_of_memory: MemoryError}.get(status, Error)
    raise kind(_last_error().decode(errors="replace"))


def check(status: int) -> None:
    if status:
        fail(status)


_last_error = _declare("last_error", c_char_p)
version = _declare("version", c_char_p)
format_at = _declare("format_at", POINTER(FormatInfo), c_size_t)
sample_weights = _declare("sample_weights", c_int, c_int32, c_uint64, c_int64, c_void_p)
library_create = _declare("library_create", c_int, c_char_p, POINTER(c_void_p))
library_describe = _declare("library_describe", c_int, c_void_p, Sink, c_void_p)
device_open = _declare("device_open", c_int, c_void_p, c_char_p, POINTER(c_void_p))
prepare = _declare("prepare", c_int, c_void_p, c_char_p, c_size_t, POINTER(c_void_p))
footprint = _declare("footprint", c_int, c_void_p, c_char_p, c_int64, POINTER(c_size_t), POINTER(c_size_t))
workspace_bytes = _declare("workspace_bytes", c_int, c_void_p, c_int64, POINTER(c_size_t))
matmul = _declare("matmul", c_int, c_void_p, c_char_p, c_void_p)
pack = _declare("pack", c_int, *[c_void_p] * 5)
unpack = _declare("unpack", c_int, *[c_void_p] * 5)
dequantize = _declare("dequantize", c_int, c_void_p, c_char_p, c_void_p)
quantize = _declare("quantize", c_int, c_void_p, c_char_p, c_void_p)
