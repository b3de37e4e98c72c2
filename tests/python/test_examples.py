"""The example programs. The first downloads a small trained model, and quantizes it as llama.cpp's converter would."""

import os
import re
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from reference import finish, full_only, quantized, start, write_gguf

EXAMPLES = Path(__file__).parents[2] / "integrations" / "python" / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = full_only


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    config, tensors = model.config, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, values in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = quantized(values) if values.ndim == 2 else values.numpy()
        tensors[names.get_name(f"model.{name}", (".weight",))] = stored
    heads = {"head_count": config.num_attention_heads, "head_count_kv": config.num_key_value_heads}
    fields = heads | {"embedding_length": config.hidden_size, "vocab_size": config.vocab_size}
    return write_gguf(tmp_path_factory.mktemp("model") / "model.gguf", "llama", tensors, fields.items())


@pytest.mark.parametrize(("int8", "limit"), [("0", 1e-5), ("1", 1e-2)])  # the tolerances of docs/python.md
def test_language_model(int8, limit, model_file, device):
    arguments = model_file, "--source", MODEL, "--device", device
    output = finish(start(EXAMPLES / "language_model.py", *arguments, QUANTJIT_INT8=int8))
    assert "Paris" in output
    assert float(re.search(r"memory: (\S+)", output)[1]) == pytest.approx(1, abs=0.05)
    assert float(re.search(r"NMSE (\S+)", output)[1]) <= limit
    losses = [float(loss) for loss in re.findall(r"loss: (\S+)", output)]
    assert losses[-1] < 0.9 * losses[0]


def test_benchmark(device):
    arguments = "--device", device, "--tokens", "1", "--command", os.environ["QUANTJIT_BIN"]
    assert re.search(r"^ +1( +\d+\.\d+){4}$", finish(start(EXAMPLES / "benchmark.py", *arguments)), re.MULTILINE)
