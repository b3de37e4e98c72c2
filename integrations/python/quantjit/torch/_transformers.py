"""Undoes what llama.cpp's converter did to a Transformers model, for the architectures that the tests compare."""

from typing import Any, TypeAlias

import torch
from torch import nn

from quantjit.torch._gguf import File, Stored
from quantjit.torch.modules import Experts

Model: TypeAlias = Any  # a PreTrainedModel

# A GGUF architecture, and the model types that it serves. Others load as cleanly, but have other permutations.
VERIFIED = {"llama": ("llama", "mistral"), "qwen2": ("qwen2",), "qwen3": ("qwen3",), "qwen3moe": ("qwen3_moe",)}

_TOP = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}
_ACTIVATIONS = {"silu": "swiglu", "gelu_pytorch_tanh": "geglu"}


def _unpermuted(name: str, tensor: Stored, heads: int) -> Stored:
    """llama.cpp rotates neighbouring rows of a head, and Transformers pairs its first half with its second."""
    if tensor.shape[0] % (2 * heads):
        raise ValueError(f"{name} has {tensor.shape[0]} rows, which are not {heads} heads of an even size")
    pairs = tensor.data.view(heads, tensor.shape[0] // heads // 2, 2, -1)
    return tensor._replace(data=pairs.transpose(1, 2).reshape(-1))


def _with_multipliers(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """NAME.scale multiplies NAME.weight. NAME.input_scale is for FP4 activations, which no kernel here makes."""
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith(".input_scale")}
    for name in tensors:
        if name.endswith(".scale") and (weight := name.removesuffix("scale") + "weight") in kept:
            kept[weight] = kept[weight]._replace(multiplier=kept.pop(name).values().reshape(-1))
    return kept


def _experts(model: Model, tensors: dict[str, Stored], layer: int, name: str) -> Experts:
    gate, up, down = (tensors.pop(f"blk.{layer}.ffn_{role}_exps.weight").weight() for role in ("gate", "up", "down"))
    old, activation = model.get_submodule(name), model.config.hidden_act
    count, hidden, inner = old.down_proj.shape
    if (gate.shape, up.shape, down.shape) != ((count, inner, hidden), (count, inner, hidden), (count, hidden, inner)):
        raise ValueError(f"{name} has {count} experts of {[inner, hidden]}, and the file's are {list(gate.shape)}")
    if activation not in _ACTIVATIONS:
        raise ValueError(f"experts take the activations {' and '.join(_ACTIVATIONS)}, and not {activation}")
    return Experts(gate, up, down, _ACTIVATIONS[activation])


def convert(model: Model, file: File) -> tuple[dict[str, Stored], dict[str, nn.Module]]:
    """The file's tensors by the model's names, and the modules that are replaced whole."""
    architecture, config = file.field("general.architecture"), model.config
    if architecture not in VERIFIED:
        raise ValueError(f"the architecture {architecture!r} has not been verified; {', '.join(VERIFIED)} have")
    if config.model_type not in VERIFIED[architecture]:
        raise ValueError(f"{file.path} holds a {architecture!r} model, and this one is {config.model_type!r}")

    tensors, names, modules = _with_multipliers(file.tensors), dict(_TOP), dict[str, nn.Module]()
    for layer in range(config.num_hidden_layers):
        names |= {f"blk.{layer}.{theirs}": f"model.layers.{layer}.{ours}" for theirs, ours in _LAYER.items()}
        if architecture == "qwen3moe" and f"blk.{layer}.ffn_gate_exps.weight" in tensors:
            name = f"model.layers.{layer}.mlp.experts"
            modules[name] = _experts(model, tensors, layer, name)

    factors = tensors.pop("rope_freqs.weight", None)
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    renamed = {}
    for name, tensor in tensors.items():
        stem, _, kind = name.rpartition(".")
        if architecture == "llama" and (role := stem.rpartition(".")[2]) in heads:
            tensor = _unpermuted(name, tensor, heads[role])
        renamed[f"{names.get(stem, stem)}.{kind}"] = tensor
    if "lm_head.weight" not in renamed and "model.embed_tokens.weight" in renamed:
        renamed["lm_head.weight"] = renamed["model.embed_tokens.weight"]

    # Llama 3 stretches its long wavelengths. A file says so in this tensor alone, so a config made from one does not.
    if factors is not None and model.model.rotary_emb.rope_type == "default":
        with torch.device("cpu"):
            rotary = modules["model.rotary_emb"] = type(model.model.rotary_emb)(config)
        rotary.inv_freq = rotary.inv_freq / factors.values()
    return renamed, modules
