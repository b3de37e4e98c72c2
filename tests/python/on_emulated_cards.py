"""All that lies below torch on a GPU, with packed weights, on two emulated cards. Their memory is the host's."""

import ctypes
import sys

import numpy as np
from reference import EXPERTS, INT8, K, N, assert_near, sample

import quantjit.numpy as qn
from quantjit import _capi, _kernels
from quantjit._operations import Operations

allocate = _capi._declare("alloc", ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))


class OnCard(np.ndarray):
    device = None

    def __array_finalize__(self, source):
        self.device = getattr(source, "device", None)


class Launcher(qn._Launcher):
    def empty(self, shape, dtype, device):
        size, memory = int(np.prod(shape)) * np.dtype(dtype).itemsize, ctypes.c_void_p()
        _capi.check(allocate(_kernels._open(device), size, memory))
        array = np.frombuffer((ctypes.c_char * size).from_address(memory.value), dtype).reshape(shape).view(OnCard)
        array.device = device
        return array


launcher = Launcher()
operations = Operations(launcher)


def upload(array, device="cuda:0"):
    copy = launcher.empty(array.shape, array.dtype, device)
    copy[...] = array
    return copy


def download(array):
    copy = np.empty(array.shape, array.dtype)
    call = _capi._declare("copy", ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.c_size_t)
    _capi.check(call(_kernels._open(array.device), copy.ctypes.data, array.ctypes.data, array.nbytes))
    return copy


weight, values = sample("Q8_0", (EXPERTS, N - 3, K), scaled=True)
packed = operations.pack(weight._replace(data=upload(weight.data), multiplier=upload(weight.multiplier)))
assert packed.packed
assert download(packed.data).tobytes()[: weight.data.nbytes] != weight.data.tobytes()
np.testing.assert_array_equal(download(operations.unpack(packed).data), weight.data)
assert_near(download(operations.dequantize(packed)), values, 1e-14)

# A view of GGUF bytes may start anywhere, and so may each of these experts.
view = upload(np.insert(weight.data.ravel(), 0, [0, 0]))[2:].reshape(weight.data.shape)
view = packed._replace(data=view)
np.testing.assert_array_equal(download(operations.unpack(operations.pack(view)).data), weight.data)
odd, odd_values = sample("Q8_0", (2, 3, 32))
assert_near(download(operations.dequantize(odd._replace(data=upload(odd.data)))), odd_values, 1e-14)

random = np.random.default_rng(1)
for tokens in (1, 20):
    x, ids = random.normal(size=(tokens, K)).astype(np.float32), random.integers(0, EXPERTS, (tokens, 2), np.int32)
    y = operations.linear(upload(x), packed, ids=upload(ids))
    assert_near(download(y), np.einsum("tk,tsnk->tsn", x, values[ids]), INT8)

try:
    operations.unpack(packed._replace(data=upload(download(packed.data), "cuda:1"), multiplier=None))
except ValueError as error:
    assert "as packed for cuda:1" in str(error)
else:
    sys.exit("bytes that were packed for another kind of card were taken")

assert_near(qn.linear(x, weight, ids=ids), np.einsum("tk,tsnk->tsn", x, values[ids]), INT8)
assert "torch" not in sys.modules
