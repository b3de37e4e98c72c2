"""Renames, splits and reorders a diffusion model's tensors from its makers' layout, by Diffusers' own converters."""

from typing import Any, TypeAlias

import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from torch import Tensor

from quantjit.torch._gguf import Stored

Model: TypeAlias = Any  # a ModelMixin


def _gathered(name: str, origins: Tensor, sources: list[Stored]) -> Stored:
    if origins.ndim != 2 or origins.shape[1] != 2:
        raise ValueError(f"{name} takes columns of a quantized tensor, which cannot be done without dequantizing")
    pieces = []
    indices, counts = torch.unique_consecutive(origins[:, 0], return_counts=True)
    for index, rows in zip(indices.tolist(), torch.split(origins[:, 1], counts.tolist()), strict=True):
        weight, first = sources[index].weight(), int(rows[0])
        in_order = torch.equal(rows, torch.arange(first, first + len(rows)))
        pieces.append(weight._replace(data=weight.data[first : first + len(rows)] if in_order else weight.data[rows]))
    if len({(piece.format, piece.shape[1]) for piece in pieces}) != 1:
        raise ValueError(f"{name} joins tensors of different formats")
    data = pieces[0].data if len(pieces) == 1 else torch.cat([piece.data for piece in pieces])
    return Stored(data.view(-1), pieces[0].format, (len(data), pieces[0].shape[1]))


def convert(model: Model, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """In place of each quantized matrix the converter gets one whose rows say where they came from."""
    known = [kind.__name__ for kind in type(model).__mro__ if kind.__name__ in SINGLE_FILE_LOADABLE_CLASSES]
    if not known or tensors.keys() >= model.state_dict().keys():
        return tensors
    sources: list[Stored] = []
    checkpoint = {}
    for name, tensor in tensors.items():
        if tensor.is_quantized_matrix() and len(tensor.shape) == 2:
            rows = torch.arange(tensor.shape[0], device="cpu")
            checkpoint[name] = torch.stack([torch.full_like(rows, len(sources)), rows], 1)
            sources.append(tensor)
        else:
            checkpoint[name] = tensor.values()
    entry: Any = SINGLE_FILE_LOADABLE_CLASSES[known[0]]
    try:
        converted = entry["checkpoint_mapping_fn"](checkpoint=checkpoint, config=model.config)
    except (KeyError, IndexError, RuntimeError) as error:
        raise ValueError(f"the file's tensors are not those of a {known[0]}, in either layout: {error!r}") from error
    return {
        name: Stored.from_values(value) if value.is_floating_point() else _gathered(name, value, sources)
        for name, value in converted.items()
    }
