"""Swaps a GGUF file's weights into a model."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from quantjit.torch import _gguf, _transformers
from quantjit.torch._gguf import Stored
from quantjit.torch.modules import Embedding, Linear
from quantjit.weight import Weight

Model = TypeVar("Model", bound=nn.Module)


def _is_from(package: str, model: nn.Module) -> bool:
    return any(kind.__module__.startswith(f"{package}.") for kind in type(model).__mro__)


def _some(names: Collection[str]) -> str:
    shown = sorted(names)[:5]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")


def _for_model(
    model: nn.Module, file: _gguf.File, rename: Callable[[str], str | None] | None
) -> tuple[dict[str, Stored], dict[str, nn.Module]]:
    if rename is not None:
        return {new: tensor for name, tensor in file.tensors.items() if (new := rename(name)) is not None}, {}
    if _is_from("transformers", model):
        return _transformers.convert(model, file)
    if _is_from("diffusers", model):
        from quantjit.torch import _diffusers

        return _diffusers.convert(model, file.tensors), {}
    return file.tensors, {}


def _with_ties(model: nn.Module, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """A file need hold a tied tensor under only one of its names."""
    slots = model.state_dict(keep_vars=True)
    held = {id(slot): tensors[name] for name, slot in slots.items() if name in tensors}
    return {name: held[id(slot)] for name, slot in slots.items() if id(slot) in held} | tensors


def _require_match(model: nn.Module, tensors: dict[str, Stored], replaced: tuple[str, ...], path: Path) -> None:
    slots = {name: slot for name, slot in model.state_dict(keep_vars=True).items() if not name.startswith(replaced)}
    if missing := slots.keys() - tensors.keys():
        raise ValueError(f"{path} lacks {_some(missing)}")
    if unused := tensors.keys() - slots.keys():
        raise ValueError(f"the model has no place for {_some(unused)} of {path}")
    for name, slot in slots.items():
        # GGUF drops or adds leading dimensions of 1.
        if [size for size in slot.shape if size != 1] != [size for size in tensors[name].shape if size != 1]:
            raise ValueError(f"{name} is {list(slot.shape)} in the model, and {list(tensors[name].shape)} in {path}")
    buffers = model.named_buffers()
    if empty := [name for name, b in buffers if b.is_meta and name not in slots and not name.startswith(replaced)]:
        raise ValueError(f"no file holds {_some(empty)}: make the model under accelerate.init_empty_weights()")


def _can_replace(model: nn.Module, name: str, tensor: Stored) -> bool:
    """Subclasses do more than multiply, and nn.MultiheadAttention reads the weight of its own."""
    stem, _, kind = name.rpartition(".")
    module = model.get_submodule(stem)
    plain = type(module) is nn.Linear or (type(module) is nn.Embedding and module.max_norm is None)
    return (
        plain
        and stem != ""
        and kind == "weight"
        and tensor.is_quantized_matrix()
        and tensor.shape == module.weight.shape
    )


def _stop_fusing(model: nn.Module) -> None:
    """For inference, torch's own encoder hands its layers' weights to one float kernel, without calling them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def load_gguf(
    model: Model,
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int = "cpu",
    rename: Callable[[str], str | None] | None = None,
) -> Model:
    """Fills `model` from a GGUF file, and returns it on `device`. Its parameters may be on the meta device.

    Each `nn.Linear` and `nn.Embedding` whose weight is quantized becomes a `Linear` or an `Embedding` of those bytes.
    Other tensors take the model's dtype. The file must hold exactly the model's tensors: by their names, in llama.cpp's
    layout for a Transformers model, or in either layout that Diffusers reads. `rename` takes the place of all that, and
    gives the model's name for a tensor, or None to leave it out.
    """
    file = _gguf.read(Path(path))
    tensors, modules = _for_model(model, file, rename)
    tensors = _with_ties(model, tensors)
    _require_match(model, tensors, tuple(f"{name}." for name in modules), file.path)

    slots = model.state_dict(keep_vars=True)
    weights: dict[int, Weight[Tensor]] = {}  # by the id of what was stored, so that tied tensors stay one
    for name in [name for name, tensor in tensors.items() if _can_replace(model, name, tensor)]:
        stem, tensor = name.removesuffix(".weight"), tensors[name]
        weight = tensor.weight()
        weight = weights.setdefault(id(tensor), weight._replace(data=nn.Parameter(weight.data, False)))
        if isinstance(model.get_submodule(stem), nn.Embedding):
            modules[stem] = Embedding(weight, slots[name].dtype)
        else:
            bias = tensors.get(f"{stem}.bias")
            modules[stem] = Linear(weight, None if bias is None else bias.values().view(-1))

    plain: dict[int, Tensor] = {}
    for name, tensor in tensors.items():
        stem, _, kind = name.rpartition(".")
        if stem not in modules:
            if id(tensor) not in plain:
                slot = slots[name]
                values = tensor.values().view(slot.shape).to(slot.dtype)
                plain[id(tensor)] = (
                    nn.Parameter(values, slot.requires_grad) if isinstance(slot, nn.Parameter) else values
                )
            setattr(model.get_submodule(stem), kind, plain[id(tensor)])
    for name, module in modules.items():
        model.set_submodule(name, module.train(model.training))
    _stop_fusing(model)
    return model.to(device)
