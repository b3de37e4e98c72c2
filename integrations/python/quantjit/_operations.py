"""The public operations, which `quantjit.numpy` and `quantjit.torch` each bind to their own arrays."""

from typing import Generic

from quantjit._calls import BYTES, DType, Matmul, as_weight, require, scale_shape
from quantjit._launches import Launcher
from quantjit.weight import A, Weight, byte_shape, format_named


class Operations(Generic[A]):
    def __init__(self, launcher: Launcher[A]) -> None:
        self.launcher = launcher

    def _matmul(self, call: Matmul[A]) -> A:
        return self.launcher.matmul(call)

    def _decode(self, weight: Weight[A], rows: A | None, dtype: DType) -> A:
        return self.launcher.decode(weight, rows, dtype)

    def _quantize(self, x: A, tiled: bool) -> tuple[A, A]:
        return self.launcher.quantize(x, tiled)

    def _result_type(self, dtype: DType, x: A | None) -> DType:
        """`x` is the input, if it is of floats."""
        return dtype or (self.launcher.float32 if x is None else x.dtype)

    def linear(
        self,
        x: A,
        weight: Weight[A],
        bias: A | None = None,
        *,
        ids: A | None = None,
        slot_weights: A | None = None,
        x_scales: A | None = None,
        dtype: DType = None,
    ) -> A:
        """`x @ weight.T + bias`, from `[..., k]` to `[..., n]`, in the type of `x` unless `dtype` is given.

        With experts, `ids` is `[..., top_k]`, and `x` has a row for each token or for each slot. The result has a row
        for each slot, or with `slot_weights` their weighted sum. A slot whose id is not an expert's gives zero.
        With `x_scales`, `x` is the codes that `quantize_mxfp8` gave, and the result is float32 by default.
        """
        dtype = self._result_type(dtype, x if x_scales is None else None)
        return self._matmul(Matmul(x, as_weight(weight), bias, dtype, ids, slot_weights, x_scales))

    def gated(
        self,
        x: A,
        gate: Weight[A],
        up: Weight[A] | None = None,
        *,
        activation: str = "swiglu",
        clamp: tuple[float, float, float] | None = None,
        bias: A | None = None,
        up_bias: A | None = None,
        ids: A | None = None,
        slot_weights: A | None = None,
        x_scales: A | None = None,
        dtype: DType = None,
    ) -> A:
        """`activation(linear(x, gate, bias), linear(x, up, up_bias))`. With no `up`, gate's rows are followed by up's.

        `activation` is "swiglu", "geglu" or "swiglu_clamped", whose `clamp` is (limit, alpha, offset). The rest is as
        for `linear`.
        """
        dtype = self._result_type(dtype, x if x_scales is None else None)
        gate, up = as_weight(gate), None if up is None else as_weight(up)
        return self._matmul(
            Matmul(x, gate, bias, dtype, ids, slot_weights, x_scales, str(activation), clamp, up, up_bias)
        )

    def mixture_of_experts(
        self,
        x: A,
        gate: Weight[A],
        up: Weight[A] | None,
        down: Weight[A],
        ids: A,
        slot_weights: A,
        *,
        activation: str = "swiglu",
    ) -> A:
        """A whole feed-forward block: `gated` for each slot's expert, then `down`, and the slots' weighted sum."""
        hidden = self.gated(x, gate, up, activation=activation, ids=ids)
        return self.linear(hidden, down, ids=ids, slot_weights=slot_weights)

    def embedding(self, ids: A, weight: Weight[A], *, dtype: DType = None) -> A:
        """The rows that `ids` name, as `[..., k]`, in float32 by default. An id that is no row's gives zeros."""
        return self._decode(as_weight(weight), ids, self._result_type(dtype, None))

    def dequantize(self, weight: Weight[A], *, dtype: DType = None) -> A:
        """All of the weight's values, in float32 by default."""
        return self._decode(as_weight(weight), None, self._result_type(dtype, None))

    def quantize_mxfp8(self, x: A, *, tiled: bool = False) -> tuple[A, A]:
        """E4M3 codes in the shape of `x`, and E8M0 scales: `[..., k / 32]`, or flat in 128x4 tiles. Both are uint8."""
        return self._quantize(x, tiled)

    def pack(self, weight: Weight[A]) -> Weight[A]:
        """A copy in the order that its device's fastest kernels read. Never store it, and never write to it."""
        return self.launcher.convert(as_weight(weight), True)

    def unpack(self, weight: Weight[A]) -> Weight[A]:
        """The weight as GGUF bytes, on the same device."""
        return self.launcher.convert(as_weight(weight), False)

    def mxfp8_weight(self, codes: A, scales: A) -> Weight[A]:
        """Joins the codes and the linear scales of a matrix, or of experts, as `quantize_mxfp8` gives them."""
        shape, device = tuple(codes.shape), codes.device
        data = self.launcher.empty(byte_shape("MXFP8", shape), self.launcher.uint8, device)
        require("codes", codes, BYTES, device)
        require("scales", scales, BYTES, device, scale_shape(shape, False))
        weight = Weight(data, "MXFP8", shape)
        for plane, part in zip(weight.planes(), (codes, scales), strict=True):
            plane[...] = part
        return weight

    def narrow(self, weight: Weight[A], dim: int, start: int, stop: int) -> Weight[A]:
        """A copy of some rows (`dim` is -2) or of whole blocks of columns (-1), of every expert, as GGUF bytes."""
        if dim not in (-2, -1) or not 0 <= start < stop <= weight.shape[dim]:
            raise ValueError(
                f"{start}:{stop} of dimension {dim} is not rows (-2) or columns (-1) of {list(weight.shape)}"
            )
        block = format_named(weight.format).block_weights
        if dim == -1 and (start % block or stop % block):
            raise ValueError(f"columns {start}:{stop} split one of {weight.format}'s blocks of {block} weights")
        *experts, n, k = weight.shape
        shape = (*experts, n, stop - start) if dim == -1 else (*experts, stop - start, k)
        data = self.launcher.empty(byte_shape(weight.format, shape), self.launcher.uint8, weight.data.device)
        result = weight._replace(data=data, shape=shape)
        for part, whole in zip(result.planes(), self.unpack(weight).planes(), strict=True):
            width = whole.shape[-1]
            part[...] = whole[..., start * width // k : stop * width // k] if dim == -1 else whole[..., start:stop, :]
        return result
