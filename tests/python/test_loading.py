"""Loading files into plain modules, and into Diffusers' models."""

import copy

import diffusers
import gguf
import numpy as np
import pytest
import torch
from accelerate import init_empty_weights
from reference import EXACT, assert_near, quantized, values_of, write_gguf
from torch import nn

import quantjit.torch as qt


def stored(state):
    """A state dict as a file holds it, and its values then."""
    tensors = {
        name: quantized(value) if value.ndim == 2 and value.shape[1] % 32 == 0 else value.numpy()
        for name, value in state.items()
    }
    values = {name: values_of(tensor) if isinstance(tensor, qt.Weight) else tensor for name, tensor in tensors.items()}
    return tensors, {name: torch.from_numpy(value).float() for name, value in values.items()}


def small():
    block = nn.TransformerEncoderLayer(64, 2, 64, dropout=0, batch_first=True)
    return nn.Sequential(nn.Embedding(64, 64), nn.LayerNorm(64), nn.Linear(64, 64), block)


IDS = torch.tensor([[1, 5, 63]])


@pytest.fixture
def tensors_and_model():
    model = small()
    tensors, values = stored(model.state_dict())
    model.load_state_dict(values)
    return tensors, model


def test_any_module(tensors_and_model, tmp_path, device):
    tensors, wanted = tensors_and_model
    path = write_gguf(tmp_path / "é model.gguf", "any", tensors)
    before = path.read_bytes()
    with torch.device("meta"):
        model = small()
    qt.load_gguf(model, path, device=device)
    assert [type(model[0]), type(model[2]), type(model[3].linear1)] == [qt.Embedding, qt.Linear, qt.Linear]
    assert_near(model(IDS.to(device)), wanted(IDS))
    with torch.no_grad():  # where torch would run a fused kernel on the layers' weights
        assert_near(model.eval()(IDS.to(device)), wanted(IDS))

    model.load_state_dict(
        {name: value if "format" in name else value * 0 for name, value in model.state_dict().items()}
    )
    assert path.read_bytes() == before


def test_a_file_in_parts_with_other_names(tensors_and_model, tmp_path):
    tensors, wanted = tensors_and_model
    tensors = {f"net.{name}": tensor for name, tensor in tensors.items()} | {"step": np.zeros(1, np.int32)}
    write_gguf(tmp_path / "model.gguf", "any", tensors, split_max_tensors=10)
    path = tmp_path / "model-00001-of-00002.gguf"
    assert_near(qt.load_gguf(small(), path, rename=lambda name: name.partition(".")[2] or None)(IDS), wanted(IDS))


@pytest.mark.parametrize("name", ["0.weight", "1.weight"])
def test_a_tied_tensor_under_one_name(name, tmp_path):
    model, weight = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64, False)), quantized(torch.randn(64, 64))
    model[1].weight = model[0].weight
    qt.load_gguf(model, write_gguf(tmp_path / "model.gguf", "any", {name: weight}))
    assert model[1].weight is model[0].weight
    assert_near(model(IDS), values_of(weight)[IDS] @ values_of(weight).T)


def test_a_big_endian_file(tmp_path):
    tensors = {"weight": np.ones((2, 2), np.float32)}
    path = write_gguf(tmp_path / "model.gguf", "any", tensors, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ValueError, match="is big-endian"):
        qt.load_gguf(nn.Linear(2, 2, False), path)


def test_tensors_that_comfyui_reshaped(tmp_path):
    model = nn.Sequential(nn.Conv1d(4, 8, 8), nn.Linear(16, 64), nn.Linear(64, 64)).requires_grad_(False)
    tensors, fields, wanted = {}, [], copy.deepcopy(model)
    for name, value in wanted.state_dict().items():
        tensors[name] = quantized(value.reshape(-1, 256)) if value.ndim > 1 else value.numpy()
        if value.ndim > 1:
            fields.append(("array", f"comfy.gguf.orig_shape.{name}", list(value.shape)))
            value.copy_(torch.from_numpy(values_of(tensors[name])).view(value.shape))
    qt.load_gguf(model, write_gguf(tmp_path / "model.gguf", "sd1", tensors, fields))
    assert [type(layer) for layer in model] == [nn.Conv1d, nn.Linear, qt.Linear]
    x = torch.randn(2, 4, 23)
    assert_near(model(x), wanted(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"2.bias": None}, "lacks 2.bias"),
        ({"9.weight": np.zeros(3, np.float32)}, "no place for 9.weight"),
        ({"2.weight": quantized(np.ones((32, 128)))}, r"2.weight is \[64, 64\] in the model, and \[32, 128\]"),
    ],
)
def test_a_file_of_another_model(change, message, tensors_and_model, tmp_path):
    tensors, model = tensors_and_model
    tensors = {name: tensor for name, tensor in (tensors | change).items() if tensor is not None}
    with pytest.raises(ValueError, match=message):
        qt.load_gguf(model, write_gguf(tmp_path / "model.gguf", "any", tensors))
    assert type(model[0]) is nn.Embedding


@pytest.mark.parametrize("kept", [0, 3, 100, -100])
def test_a_file_that_is_cut_short(kept, tensors_and_model, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "any", tensors_and_model[0])
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="cut short"):
        qt.load_gguf(small(), path)


def sd3():
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    image = {"sample_size": 8, "patch_size": 2, "in_channels": 16, "out_channels": 16, "pos_embed_max_size": 8}
    return diffusers.SD3Transformer2DModel(num_layers=1, caption_projection_dim=64, **sizes, **image)


def as_its_makers_save_it():
    layers = {
        "x_embedder.proj": (64, 16, 2, 2),
        "t_embedder.mlp.0": (64, 256),
        "t_embedder.mlp.2": (64, 64),
        "y_embedder.mlp.0": (64, 64),
        "y_embedder.mlp.2": (64, 64),
        "context_embedder": (64, 64),
        "joint_blocks.0.x_block.attn.qkv": (192, 64),
        "joint_blocks.0.x_block.attn.proj": (64, 64),
        "joint_blocks.0.x_block.adaLN_modulation.1": (384, 64),
        "joint_blocks.0.x_block.mlp.fc1": (256, 64),
        "joint_blocks.0.x_block.mlp.fc2": (64, 256),
        "joint_blocks.0.context_block.attn.qkv": (192, 64),
        "joint_blocks.0.context_block.adaLN_modulation.1": (128, 64),
        "final_layer.linear": (64, 64),
        "final_layer.adaLN_modulation.1": (128, 64),
    }
    state = {"pos_embed": torch.randn(1, 64, 64)}
    for name, shape in layers.items():
        state |= {f"{name}.weight": torch.randn(shape) / 10, f"{name}.bias": torch.randn(shape[0]) / 10}
    return state


@pytest.mark.parametrize("original", [False, True])
@torch.no_grad()
def test_diffusers(original, tmp_path, device):
    wanted = sd3()
    tensors, values = stored(as_its_makers_save_it() if original else wanted.state_dict())
    convert = diffusers.loaders.single_file_utils.convert_sd3_transformer_checkpoint_to_diffusers
    wanted.load_state_dict(convert(values) if original else values)
    with init_empty_weights():
        model = sd3()
    qt.load_gguf(model, write_gguf(tmp_path / "sd3.gguf", "sd3", tensors), device=device)
    assert not any(type(module) is nn.Linear for module in model.modules())
    assert model.dtype == torch.float32
    inputs = torch.randn(1, 16, 8, 8), torch.randn(1, 5, 64), torch.randn(1, 64), torch.tensor([500.0])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_near(model(*(each.to(device) for each in inputs)).sample, wanted(*inputs).sample, 4 * EXACT)
