"""Modules with one copy of a quantized weight: packed on a GPU, and GGUF bytes wherever it leaves the module."""

import copy
import dataclasses
import weakref
import zlib
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from quantjit._calls import as_weight, require_weight
from quantjit._outlines import require_bytes
from quantjit.torch import functional
from quantjit.torch._launcher import launcher
from quantjit.weight import Weight, format_named

Argument: TypeAlias = Any  # passed on to torch


@dataclasses.dataclass
class _Parcel:
    """A weight in a pickle, as GGUF bytes on the CPU."""

    weight: Tensor
    checksum: int


# A pickler holds these until it is done, and so tied modules find the same one.
_parcels: weakref.WeakValueDictionary[tuple[int, int], _Parcel] = weakref.WeakValueDictionary()


def _checksum(data: Tensor) -> int:
    return zlib.crc32(data.cpu().contiguous().numpy().data)


def _matrix(weight: Weight[Any]) -> Weight[Any]:
    if len(as_weight(weight).shape) != 2:
        raise ValueError(f"the weight is {list(weight.shape)}, and must be one matrix; `Experts` takes several")
    return weight


class Quantized(nn.Module):
    """Holds a weight. `weight` is its bytes; `bias` and `multiplier` stay float32, which is what kernels read."""

    weight: Tensor
    format_id: Tensor
    multiplier: Tensor | None

    def __init__(self, weight: Weight[Any], bias: Tensor | None = None) -> None:
        nn.Module.__init__(self)  # and not that of nn.Linear, which would allocate floats
        # A parameter is kept as it is, which ties two modules.
        data = as_weight(weight).data
        if not isinstance(data, nn.Parameter):
            data = nn.Parameter(functional.as_tensor(data), False)
        self.weight, self.format, self.shape = data, weight.format, tuple(weight.shape)
        # Several formats have rows of the same size, so a checkpoint must say which it holds.
        self.register_buffer("format_id", torch.tensor(format_named(weight.format).id, device=data.device))
        for name, values in (("bias", bias), ("multiplier", weight.multiplier)):
            floats = None if values is None else functional.as_tensor(values).detach().to(data.device, torch.float32)
            self.register_buffer(name, None if floats is None else floats.clone())
        require_weight("the weight", self.quantized, self._buffers["bias"], data.device)
        require_bytes(self.quantized)
        self._pack()

    @property
    def quantized(self) -> Weight[Tensor]:
        """The weight as the operations take it."""
        # nn.Module finds these only after an ordinary lookup has failed, which takes a microsecond each.
        # A replica that nn.DataParallel made has its parameters as plain attributes.
        weight: Any = self._parameters["weight"] if "weight" in self._parameters else self.weight  # noqa: SIM401
        return Weight(weight, self.format, self.shape, self._buffers["multiplier"])

    def extra_repr(self) -> str:
        return f"{self.format}, shape={list(self.shape)}, bias={self.bias is not None}"

    def reset_parameters(self) -> None:
        """A quantized weight has no initial value to return to."""

    def _pack(self) -> None:
        if functional.gains_by_packing(self.weight.device):
            self.weight.data = functional.pack(self._bytes()).data

    def _bytes(self) -> Weight[Tensor]:
        return Weight(self.weight.data, self.format, self.shape)

    def _unpacked(self) -> Tensor:
        return functional.unpack(self._bytes()).data

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_type(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        if fn(self.weight.new_empty(0)).device != self.weight.device:
            self.weight.data = self._unpacked()
        super()._apply(keeping_type, recurse)  # type: ignore[no-untyped-call]
        self._pack()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.quantized.packed and not keep_vars:
            destination[prefix + "weight"] = self._unpacked().cpu()  # the GPU may have no room for a second model

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Argument) -> None:
        found, own = state_dict.get(prefix + "format_id"), format_named(self.format).id
        if found is not None and int(found) != own:
            raise ValueError(
                f"{prefix}weight is {self.format} (id {own}), and the checkpoint's has the id {int(found)}"
            )
        # The bytes are replaced, and must stay as fit for training as they were.
        with torch.inference_mode(self.weight.is_inference()):
            weight, old = self.weight, self._bytes()
            if prefix + "weight" in state_dict:
                # GGUF bytes may be the caller's, or a read-only file's.
                weight.data = self._unpacked() if old.packed else old.data.clone()
            super()._load_from_state_dict(state_dict, prefix, *others)
            self._pack()
            if old.packed and self.weight is weight and weight.data_ptr() != old.data.data_ptr():
                weight.data = old.data.copy_(weight.data)  # a captured graph goes on reading the old address
                launcher.wait(weight.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy is on the same device, and so its bytes stay packed."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        vars(twin).update(copy.deepcopy(super().__getstate__(), memo))  # type: ignore[no-untyped-call]
        launcher.wait(self.weight.device)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        if self.weight.is_meta:
            return state
        weight = self.weight
        if self.quantized.packed or not weight.is_cpu:
            weight = nn.Parameter(self._unpacked().cpu(), False)
        checksum = _checksum(weight)
        parcel = _parcels.setdefault((id(self.weight), checksum), _Parcel(weight, checksum))
        return state | {"_parameters": self._parameters | {"weight": parcel.weight}, "parcel": parcel}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parcel = state.pop("parcel", None)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        device = self.format_id.device  # which has followed torch.load's map_location
        # Torch's older file format fills in tensors only after it has made all objects, and the checksum shows that.
        if parcel and functional.gains_by_packing(device) and _checksum(self.weight) == parcel.checksum:
            self.weight.data = self.weight.data.to(device)
            self._pack()


class Linear(Quantized, nn.Linear):
    """An `nn.Linear` with a frozen, quantized weight. Being one lets PEFT and its like find and wrap it."""

    def __init__(self, weight: Weight[Any], bias: Tensor | None = None) -> None:
        super().__init__(_matrix(weight), bias)
        self.out_features, self.in_features = weight.shape

    def forward(self, input: Tensor) -> Tensor:
        bias = self._buffers["bias"] if "bias" in self._buffers else self.bias  # noqa: SIM401 (get would look up both)
        return functional.linear(input, self.quantized, bias)


class Embedding(Quantized, nn.Embedding):
    """An `nn.Embedding` with a frozen, quantized table. Its results are `dtype`, which follows `.to()`."""

    def __init__(self, weight: Weight[Any], dtype: torch.dtype | None = None) -> None:
        super().__init__(_matrix(weight))
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx, self.max_norm, self.norm_type = None, None, 2.0
        self.scale_grad_by_freq, self.sparse = False, False
        self.dtype = dtype or torch.get_default_dtype()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(self.weight.new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)

    def forward(self, input: Tensor) -> Tensor:
        torch._assert_async(((input >= 0) & (input < self.num_embeddings)).all(), "an id is not a row of the embedding")
        return functional.embedding(input, self.quantized, dtype=self.dtype)


class Experts(nn.Module):
    """The feed-forward blocks of a mixture of experts. With no `up`, each of gate's matrices is followed by up's."""

    def __init__(
        self, gate: Weight[Any], up: Weight[Any] | None, down: Weight[Any], activation: str = "swiglu"
    ) -> None:
        super().__init__()
        self.gate, self.up, self.down = Quantized(gate), None if up is None else Quantized(up), Quantized(down)
        self.num_experts, self.activation = gate.shape[0], activation

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        weights = self.gate.quantized, None if self.up is None else self.up.quantized, self.down.quantized
        return functional.mixture_of_experts(
            hidden_states, *weights, top_k_index, top_k_weights, activation=self.activation
        )
