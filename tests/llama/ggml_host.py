"""Plays llama.cpp's part over ggml's own libraries: loads backends, places weights and schedules graphs."""

import ctypes
import functools
import os
import re
import zlib
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest
from numpy.typing import NDArray

Array = NDArray[Any]
FOLDER = Path(os.environ["QUANTJIT_BIN"]).parents[1] / "llama"
PROGRAMS = FOLDER / "host" / "bin"
BACKEND = FOLDER / "libggml-quantjit.so"
CUDA = FOLDER / "libqj_llama_cuda.so"
F32, I32 = 0, 26
USAGE_WEIGHTS = 1
ABORTED = 1
NMSE_LIMIT = 5e-4  # that of test-backend-ops: both sides round their activations

needs_llama_cpp = pytest.mark.skipif(not BACKEND.exists(), reason="the build was given no llama.cpp tree to test with")


def emulated_cards(cards: str) -> dict[str, str]:
    """One plan for every token count is enough here, and far less to compile."""
    emulation = FOLDER.parent / "emulation"
    libraries = {"LD_LIBRARY_PATH": str(emulation), "QUANTJIT_NVRTC": str(emulation / "nvrtc")}
    return libraries | {"QJ_EMULATED_GPUS": cards, "QUANTJIT_PLAN": "decode tokens=4 with=f16"}


@functools.cache
def libggml() -> ctypes.CDLL:
    return ctypes.CDLL(str(PROGRAMS / "libggml.so"), ctypes.RTLD_GLOBAL)


def call(name: str, *args: object, gives: type = c_void_p) -> Any:  # noqa: ANN401 (as `gives` says)
    """Calls ggml_NAME. Every int is passed in a whole register, which serves for pointers and narrower integers too."""
    function = libggml()[f"ggml_{name}"]
    function.restype = gives
    kinds: dict[type, Any] = {int: c_int64, float: c_float, str: lambda text: c_char_p(text.encode())}
    return function(*(kinds.get(type(arg), lambda same: same)(arg) for arg in args))


def load(path: Path) -> bool:
    return call("backend_load", str(path)) is not None


def new_backend(device: str) -> int:
    backend = int(call("backend_init_by_name", device, None))
    if device == "CPU":
        call("backend_cpu_set_n_threads", backend, 1)
    return backend


@functools.cache
def quantized_types() -> dict[str, int]:
    """By name. Q8_1 and Q8_K are only for activations."""
    ids = range(43)
    names = {call("type_name", i, gives=c_char_p).decode(): i for i in ids if call("is_quantized", i, gives=c_bool)}
    return {name: i for name, i in names.items() if name not in ("q8_1", "q8_K")}


def new_context() -> int:
    class Parameters(ctypes.Structure):
        _fields_: ClassVar = [("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool)]

    return int(call("init", Parameters(1 << 20, None, True)))


def new_tensor(context: int, kind: int, name: str, shape: Sequence[int]) -> int:
    return int(call("set_name", call("new_tensor", context, kind, len(shape), (c_int64 * 4)(*shape)), name))


def buffer_of(tensor: int) -> c_void_p:
    """The field itself, which follows the tensor's type."""
    return c_void_p.from_address(tensor + 8)


def sources_of(tensor: int) -> list[int]:
    """They follow its type, buffer, sizes, strides, operation, parameters and flags."""
    return list((c_size_t * 10).from_address(tensor + 152))


def write(tensor: int, values: Array, offset: int = 0) -> None:
    call("backend_tensor_set", tensor, values.ctypes.data, offset, values.nbytes)


def read(tensor: int) -> Array:
    values = np.zeros(call("nbytes", tensor, gives=c_size_t), np.uint8)
    call("backend_tensor_get", tensor, values.ctypes.data, 0, values.nbytes)
    return values


def contents(kind: int, name: str, count: int) -> Array:
    """A weight's bytes, which depend on its name."""
    seed = zlib.crc32(name.encode())
    if kind == F32:
        return np.random.default_rng(seed).normal(0, 0.5, count).astype(np.float32).view(np.uint8)
    blocks = np.zeros(call("row_size", kind, count, gives=c_size_t), np.uint8)
    sample = ctypes.CDLL(os.environ["QUANTJIT_TEST_LIBRARY"]).qj_sample_weights
    assert sample(kind, c_int64(seed), c_int64(count), c_void_p(blocks.ctypes.data)) == 0
    return blocks


class Engine:
    """Weights and a scheduler, on backends of which the last is the CPU's. `home` gives each weight's device."""

    def __init__(self, backends: Sequence[int], home: Callable[[str], str] = lambda _: "CPU") -> None:
        self.backends, self.home = backends, home
        self.weights: dict[str, int] = {}
        self.scheduler = call("backend_sched_new", (c_void_p * 4)(*backends), None, len(backends), 2048, 0, 1)
        self.context, self.graph, self.tokens = new_context(), 0, 0
        self.inputs: dict[int, tuple[str, Sequence[int]]] = {}
        self.outputs: Sequence[int] = ()

    def weight(self, name: str, kind: str, *shape: int) -> int:
        if name not in self.weights:
            context, number = new_context(), quantized_types().get(kind, F32)
            tensor = self.weights[name] = new_tensor(context, number, name, shape)
            memory = call("backend_dev_buffer_type", call("backend_dev_by_name", self.home(name)))
            call(
                "backend_buffer_set_usage", call("backend_alloc_ctx_tensors_from_buft", context, memory), USAGE_WEIGHTS
            )
            values, chunk = contents(number, name, int(np.prod(shape))), 1001  # which splits blocks
            for first in range(0, values.size, chunk):
                piece = values[first : first + chunk]
                call("backend_tensor_set_async", self._backend_of(name), tensor, piece.ctypes.data, first, piece.size)
        return self.weights[name]

    def _backend_of(self, weight: str) -> int:
        return next(b for b in self.backends if call("backend_name", b, gives=c_char_p).decode() == self.home(weight))

    def input(self, name: str, *shape: int) -> int:
        """One named "ids" holds a permutation in each row."""
        tensor = new_tensor(self.context, I32 if name == "ids" else F32, name, shape)
        call("set_input", tensor)
        self.inputs[tensor] = (name, shape)
        return tensor

    def op(self, name: str, *args: object) -> int:
        return int(call(name, self.context, *args))

    def expand(self, tensor: int) -> int:
        call("build_forward_expand", self.graph, tensor)
        return tensor

    def build(self, model: Callable[["Engine"], Sequence[int]], tokens: int) -> "Engine":
        """In the memory of the graph before, so that its nodes have the same addresses."""
        call("reset", self.context)
        self.tokens, self.inputs = tokens, {}
        self.graph = call("new_graph", self.context)
        self.outputs = model(self)
        for output in self.outputs:
            call("set_output", self.expand(output))
        call("backend_sched_reset", self.scheduler)
        assert call("backend_sched_alloc_graph", self.scheduler, self.graph, gives=c_bool)
        return self

    def run(self, seed: int = 0) -> list[Array]:
        for tensor, (name, shape) in self.inputs.items():
            values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape[::-1], np.float32)
            write(tensor, np.argsort(values).astype(np.int32) if name == "ids" else values)
        assert call("backend_sched_graph_compute", self.scheduler, self.graph, gives=c_int) == 0
        return [read(output).view(np.float32) for output in self.outputs]


def assert_close(results: Sequence[Array], expected: Sequence[Array]) -> None:
    for ours, theirs in zip(results, expected, strict=True):
        assert np.any(theirs != 0)
        assert np.sum((ours - theirs) ** 2, dtype=np.float64) <= NMSE_LIMIT * np.sum(theirs**2, dtype=np.float64)


def launches(trace: str) -> list[str]:
    """What each matmul in a trace was: its device, and its formats and forms, as in "cpu Q4_K swiglu"."""
    lines = re.findall(r"info: (\S+): matmul (.*?) tokens=", trace)
    dull = re.compile(r"\d|f32|(un)?packed")
    return [" ".join([device, *(w.split(":")[0] for w in what.split() if not dull.match(w))]) for device, what in lines]
