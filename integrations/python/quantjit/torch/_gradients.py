"""A matmul's gradients for its input, biases and slot weights. Quantized weights are constants."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from quantjit._calls import Matmul, Shape
from quantjit.torch._launcher import launcher
from quantjit.weight import Weight

PANEL_BYTES = 32 << 20  # the most that is dequantized at a time
_DEFAULT_CLAMP = (7.0, 1.702, 1.0)  # as in quantjit.h


def _times_matrix(y: Tensor, weight: Weight[Tensor], expert: int) -> Tensor:
    n, k = weight.shape[-2:]
    height = min(n, max(1, PANEL_BYTES // (k * y.element_size())))
    panel = y.new_empty((height, k))
    total = y.new_zeros((y.shape[0], k), dtype=torch.float32)
    for first in range(0, n, height):
        rows = torch.arange(first, min(first + height, n), dtype=torch.int32, device=y.device)
        launcher.decode_into(panel, weight, expert, rows)
        total += y[:, first : first + height] @ panel[: len(rows)]
    return total


def transposed(y: Tensor, ids: Tensor | None, weight: Weight[Tensor]) -> Tensor:
    """`y @ weight` in float32, each row by the expert that its id names. Reading the ids waits for the device."""
    n, k = weight.shape[-2:]
    if y.shape[-1] != n or (None if ids is None else ids.shape) != (y.shape[:-1] if len(weight.shape) == 3 else None):
        raise ValueError(f"y is {list(y.shape)}, and must be [..., {n}], with an id for each row if there are experts")
    rows = y.reshape(-1, n)
    with torch.autocast(y.device.type, enabled=False):
        if ids is None:
            return _times_matrix(rows, weight, 0).view(*y.shape[:-1], k)
        result = y.new_zeros((*y.shape[:-1], k), dtype=torch.float32)
        sorted_ids, order = ids.reshape(-1).sort(stable=True)
        experts, counts = torch.unique_consecutive(sorted_ids, return_counts=True)
        for expert, slots in zip(experts.tolist(), torch.split(order, counts.tolist()), strict=True):
            if 0 <= expert < weight.shape[0]:
                result.view(-1, k)[slots] = _times_matrix(rows[slots], weight, expert)
    return result


def _finish(call: Matmul[Tensor], products: Sequence[Tensor], slot_weights: Tensor | None = None) -> Tensor:
    """All that a kernel does after its products, for torch to differentiate."""
    y = products[0]
    if call.activation is not None:
        gate, up = products if call.up is not None else y.chunk(2, -1)
        if call.activation == "swiglu_clamped":
            limit, alpha, offset = call.clamp or _DEFAULT_CLAMP
            gate = gate.clamp(max=limit)
            y = gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + offset)
        else:
            y = (
                functional.silu(gate) if call.activation == "swiglu" else functional.gelu(gate, approximate="tanh")
            ) * up
    return y if slot_weights is None else (y * slot_weights.unsqueeze(-1)).sum(-2)


def _bias_gradient(grad: Tensor, ids: Tensor | None, weight: Weight[Tensor]) -> Tensor:
    rows = grad.reshape(-1, grad.shape[-1]).float()
    if ids is None:
        return rows.sum(0)
    experts, n, _ = weight.shape  # two more rows catch the slots that have no expert
    return rows.new_zeros((experts + 2, n)).index_add(0, ids.reshape(-1).clamp(-1, experts) + 1, rows)[1:-1]


def gradients(
    call: Matmul[Tensor],
    grad: Tensor,
    x_shape: Shape,
    needed: Sequence[bool],
    multiply: Callable[[Matmul[Tensor]], Tensor],
    multiply_transposed: Callable[[Tensor, Tensor | None, Weight[Tensor]], Tensor],
) -> list[Tensor | None]:
    """Those of x, bias, up_bias and slot_weights. `needed` is of the first three."""
    ids = call.ids
    parts = [(call.weight, call.bias)] if call.up is None else [(call.weight, call.bias), (call.up, call.up_bias)]
    grads: Sequence[Tensor] = [grad]
    found: list[Tensor | None] = [None] * 4
    if call.activation is not None or call.slot_weights is not None:
        # The forward kernel never stored its products, so they are made again.
        products = [multiply(Matmul(call.x, w, bias, torch.float32, ids, None, call.x_scales)) for w, bias in parts]
        shares = [] if call.slot_weights is None else [call.slot_weights]
        pull_back = torch.func.vjp(lambda *primals: _finish(call, *primals), products, *shares)[1]
        grads, *of_shares = pull_back(grad.float())
        found[3] = of_shares[0] if shares else None
    if needed[0]:
        terms = [multiply_transposed(g.to(grad.dtype), ids, w) for g, (w, _) in zip(grads, parts, strict=True)]
        total = sum(terms[1:], terms[0])
        found[0] = total if total.ndim == len(x_shape) else total.sum(-2)  # a token's slots all read its one row
    for index, (g, (weight, _)) in enumerate(zip(grads, parts, strict=True), start=1):
        if needed[index]:
            found[index] = _bias_gradient(g, ids, weight)
    return found
