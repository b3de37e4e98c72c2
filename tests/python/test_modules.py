"""A module keeps one copy of its weight, and only GGUF bytes ever leave it."""

import copy
import io
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from reference import K, N, assert_near, sample
from torch import nn

import quantjit.torch as qt

WEIGHT, VALUES = sample(scaled=True)
BYTES, VALUES = torch.from_numpy(WEIGHT.data), torch.from_numpy(VALUES)
X, BIAS = torch.linspace(-1, 2, 3 * K).view(3, K), torch.linspace(0, 1, N)


@pytest.fixture
def device(device, monkeypatch):
    """Here the CPU packs as a GPU does. Its packed bytes keep their order, but have another shape."""
    if device == "cpu":
        monkeypatch.setattr(qt.functional, "gains_by_packing", lambda place: place.type != "meta")
    return device


def layer_on(device):
    layer = qt.Linear(WEIGHT, BIAS).to(device)
    assert layer.quantized.packed
    return layer


def assert_works(layer):
    assert_near(layer(X.to(layer.weight.device)), X.double() @ VALUES.T + BIAS)


def test_one_copy(device):
    layer = layer_on(device)
    assert_works(layer)
    held = sum(tensor.untyped_storage().nbytes() for tensor in (*layer.parameters(), *layer.buffers()))
    assert held < 1.05 * BYTES.nbytes
    assert not any(isinstance(value, torch.Tensor) for value in vars(layer).values())


def test_the_cpu_uses_the_bytes_in_place():
    assert qt.Linear(WEIGHT).to("cpu", torch.bfloat16).weight.data_ptr() == WEIGHT.data.ctypes.data


@pytest.mark.filterwarnings("error")
def test_bytes_in_a_read_only_file(tmp_path):
    sample(seed=1)[0].data.tofile(tmp_path / "bytes")
    mapped = np.memmap(tmp_path / "bytes", mode="r", shape=BYTES.shape)
    layer = qt.Linear(WEIGHT._replace(data=mapped), BIAS)
    layer.load_state_dict(qt.Linear(WEIGHT, BIAS).state_dict())
    assert_works(layer)


def test_casting_changes_only_an_embeddings_results(device):
    model = nn.Sequential(qt.Embedding(WEIGHT), layer_on(device)).to(device)
    assert_near(model.bfloat16().half()[0](torch.tensor([3], device=device)), VALUES[3:4], 0)
    assert model[0].dtype == torch.float16
    assert_works(model.type(torch.float16)[1])


def test_moving(device):
    assert layer_on(device).to("meta").weight.shape == BYTES.shape
    assert_works(layer_on(device).cpu().to(device).cpu())


def test_tied_weights_move_together(device):
    table = qt.Embedding(WEIGHT)
    model = nn.Sequential(table, qt.Linear(table.quantized)).to(device)
    assert model[0].weight is model[1].weight
    assert_near(model(torch.tensor([1, 2], device=device)), VALUES[1:3] @ VALUES.T)


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict(assign, device):
    state = safetensors.torch.load(safetensors.torch.save(layer_on(device).state_dict()))
    assert torch.equal(state["weight"], BYTES)
    other = qt.Linear(sample(seed=1, scaled=True)[0], torch.zeros(N)).to(device)
    other.load_state_dict(state, assign=assign)
    assert_works(other)
    assert other.to(device).quantized.packed

    empty = layer_on(device).to("meta").to_empty(device=device)
    empty.load_state_dict(state)
    assert_works(empty)


def test_a_checkpoint_of_another_format_with_rows_as_long(device):
    layer = layer_on(device)
    with pytest.raises(ValueError, match="is Q4_K"):
        layer.load_state_dict(qt.Linear(sample("Q4_0", scaled=True)[0], BIAS).state_dict())
    assert_works(layer)


def saved_and_loaded(layer, **options):
    torch.save(layer, file := io.BytesIO(), **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_a_duplicate_is_packed_and_tied(duplicate, device):
    layer = layer_on(device)
    model = nn.Sequential(qt.Embedding(layer.quantized), layer)
    for _ in range(2):
        twin = duplicate(model)
        assert twin[0].weight is twin[1].weight
        assert twin[1].weight.data_ptr() != layer.weight.data_ptr()
        for each in (layer, twin[1]):
            assert each.quantized.packed
            assert each.weight.device.type == device
            assert_works(each)
    assert duplicate(layer.to("meta")).weight.is_meta


def test_a_pickle_holds_gguf_bytes(device, monkeypatch):
    layer = layer_on(device)
    shallow = copy.copy(layer)
    torch.save(layer, file := io.BytesIO())
    assert_works(shallow)
    monkeypatch.undo()
    twin = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)
    assert torch.equal(twin.weight, BYTES)
    assert_works(twin)


def test_torchs_older_file_format(device):
    assert_works(saved_and_loaded(layer_on(device), _use_new_zipfile_serialization=False).to(device))


def test_loading_keeps_the_address_that_a_graph_captured(device):
    layer = qt.Linear(sample(seed=1, scaled=True)[0], torch.zeros(N)).to(device)
    captured = layer.quantized._replace(data=layer.weight.data)
    layer.load_state_dict(layer_on(device).state_dict())
    assert layer.weight.data_ptr() == captured.data.data_ptr()
    assert_near(qt.linear(X.to(device), captured), X.double() @ VALUES.T)


@pytest.mark.parametrize("packed", [False, True])
def test_training_after_loading_in_inference_mode(packed, device, monkeypatch):
    if not packed:
        monkeypatch.undo()
    layer, x = qt.Linear(WEIGHT).to(device), X.to(device, copy=True).requires_grad_()
    with torch.inference_mode():
        layer.load_state_dict(layer.state_dict())
    layer(x).sum().backward()
    assert_near(x.grad, VALUES.sum(0).expand(3, K))


def test_a_replica_as_data_parallel_makes_it(device):
    layer = layer_on(device)
    replica = layer._replicate_for_data_parallel()
    replica.weight = layer.weight.detach()
    assert_works(replica)


def test_a_layer_is_refused_when_it_is_made():
    with pytest.raises(ValueError, match=r"bias is \[3\]"):
        qt.Linear(WEIGHT, torch.ones(3))
    with pytest.raises(ValueError, match=r"is \[63, 144\]"):
        qt.Linear(WEIGHT._replace(data=WEIGHT.data[1:]))
    with pytest.raises(ValueError, match="must be one matrix"):
        qt.Embedding(sample(shape=(2, N, K))[0])
    with pytest.raises(TypeError, match="must be a Weight"):
        qt.Linear(VALUES)


def test_packed_bytes_that_moved_unawares(card):
    layer = layer_on(card)
    for tensor in (*layer.parameters(), *layer.buffers()):
        tensor.data = tensor.data.cpu()
    with pytest.raises(ValueError, match="as packed for cpu"):
        layer(X)


def test_a_bias_can_be_trained(device):
    layer = layer_on(device)
    layer.bias = nn.Parameter(layer.bias)
    layer(X.to(device)).sum().backward()
    assert layer.bias.grad.tolist() == [3] * N


@pytest.mark.parametrize("stray", [-1, N])
def test_an_id_beyond_the_embedding(stray):
    with pytest.raises(RuntimeError, match="not a row of the embedding"):
        qt.Embedding(WEIGHT)(torch.tensor([0, stray]))
