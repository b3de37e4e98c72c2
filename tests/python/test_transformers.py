"""Loading llama.cpp's files into Transformers' models, against Transformers' own loader, which dequantizes them."""

import numpy as np
import peft
import pytest
import torch
import transformers
from accelerate import init_empty_weights
from reference import EXACT, assert_near, quantized, values_of, write_gguf

import quantjit.torch as qt
from quantjit.torch._transformers import VERIFIED

WIDTH, HEADS, KV_HEADS, LAYERS = 256, 2, 1, 2  # Transformers takes a Qwen3 file's heads to be 128 wide
HEAD, INNER, VOCABULARY, EXPERTS = WIDTH // HEADS, 128, 128, 4
IDS = torch.tensor([[1, 17, 5, 99, 127, 64, 3, 3, 80, 41]])


def tensors_of(architecture):
    random = np.random.default_rng(1)

    def matrix(*shape):
        return quantized(random.normal(0, shape[-1] ** -0.5, shape))

    def vector(*shape):
        return random.normal(1, 0.3, shape).astype(np.float32)

    tensors = {"token_embd.weight": matrix(VOCABULARY, WIDTH), "output_norm.weight": vector(WIDTH)}
    if architecture != "qwen3":  # which is tied, as its small models are
        tensors["output.weight"] = matrix(VOCABULARY, WIDTH)
    for layer in range(LAYERS):
        rows = {"attn_q": WIDTH, "attn_k": KV_HEADS * HEAD, "attn_v": KV_HEADS * HEAD}
        own = {f"{name}.weight": matrix(n, WIDTH) for name, n in (rows | {"attn_output": WIDTH}).items()}
        own |= {"attn_norm.weight": vector(WIDTH), "ffn_norm.weight": vector(WIDTH)}
        if architecture == "qwen2":
            own |= {f"{name}.bias": vector(n) for name, n in rows.items()}
        if architecture.startswith("qwen3"):
            own |= {"attn_q_norm.weight": vector(HEAD), "attn_k_norm.weight": vector(HEAD)}
        experts, suffix = ((EXPERTS,), "_exps") if architecture == "qwen3moe" else ((), "")
        for role, shape in {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}.items():
            own[f"ffn_{role}{suffix}.weight"] = matrix(*experts, *shape)
        if experts:
            own["ffn_gate_inp.weight"] = (vector(EXPERTS, WIDTH) - 1) / 4
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in own.items()}
    return tensors


def write(path, architecture, tensors):
    fields = {
        "context_length": 64,
        "block_count": LAYERS,
        "embedding_length": WIDTH,
        "feed_forward_length": INNER,
        "head_count": HEADS,
        "head_count_kv": KV_HEADS,
        "key_length": HEAD,
        "rope_dimension_count": HEAD,
        "rope_freq_base": 10000.0,
        "layer_norm_rms_eps": 1e-6,
        "vocab_size": VOCABULARY,
    }
    if architecture == "qwen3moe":
        fields |= {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": INNER}
    return write_gguf(path, architecture, tensors, fields.items())


def config_of(path, **changes):
    config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    config.update({"moe_intermediate_size": INNER} | changes)
    return config


def ours(path, config=None, **options):
    with init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(config or config_of(path))
    return qt.load_gguf(model, path, **options).eval()


def theirs(path, config=None):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(path.parent, gguf_file=path.name, config=config or config_of(path), dtype=torch.float32)


def assert_same_logits(model, wanted):
    assert_near(model(IDS.to(model.device)).logits, wanted(IDS).logits, 4 * EXACT)


@pytest.mark.parametrize(("architecture", "kind"), [(name, kind) for name in VERIFIED for kind in VERIFIED[name]])
def test_each_verified_architecture(architecture, kind, tmp_path, device):
    path = write(tmp_path / "model.gguf", architecture, tensors_of(architecture))
    config = config_of(path)
    if kind != config.model_type:
        config = transformers.AutoConfig.for_model(**config.to_dict() | {"model_type": kind})
    model, wanted = ours(path, config, device=device), theirs(path)
    assert model.config.model_type == kind
    assert_same_logits(model, wanted)

    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert held == pytest.approx(path.stat().st_size, rel=0.05)
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert model.generate(IDS.to(device), **settings).tolist() == wanted.generate(IDS, **settings).tolist()

    inputs = torch.randn(1, 6, WIDTH, requires_grad=True)
    losses = (each(inputs_embeds=inputs.to(each.device)).logits.square().sum() for each in (model, wanted))
    assert_near(*(torch.autograd.grad(loss, inputs)[0] for loss in losses), 4 * EXACT)


def test_llama_3_keeps_its_long_wavelengths(tmp_path):
    plain = write(tmp_path / "plain.gguf", "llama", tensors_of("llama"))
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    config = config_of(plain, rope_parameters=rope | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0})
    wanted = theirs(plain, config)
    factors = (1e4 ** -(torch.arange(0, HEAD, 2) / HEAD) / wanted.model.rotary_emb.inv_freq).numpy()
    assert factors.max() == pytest.approx(8)
    path = write(tmp_path / "model.gguf", "llama", tensors_of("llama") | {"rope_freqs.weight": factors})
    assert_same_logits(ours(path), wanted)
    assert_same_logits(ours(path, config), wanted)


def test_scales_beside_weights(tmp_path):
    tensors, scaled = tensors_of("qwen3moe"), {"blk.0.attn_v": [3.0], "blk.1.ffn_up_exps": [1.0, 2.0, 0.5, 4.0]}
    scales = {f"{name}.scale": np.float32(values) for name, values in scaled.items()}
    path = write(tmp_path / "model.gguf", "qwen3moe", tensors | scales | {"blk.0.attn_v.input_scale": np.float32([9])})
    for name, values in scaled.items():
        weight = tensors[f"{name}.weight"]._replace(multiplier=np.float32(values))
        tensors[f"{name}.weight"] = np.float32(values_of(weight))
    floats = write(tmp_path / "floats.gguf", "qwen3moe", tensors)
    wanted = theirs(floats)
    assert_same_logits(ours(path), wanted)
    assert_same_logits(ours(floats), wanted)


def test_lora_trains_as_on_the_dequantized_model(tmp_path, device):
    path = write(tmp_path / "model.gguf", "llama", tensors_of("llama"))
    curves = []
    for base in (ours(path), theirs(path)):
        torch.manual_seed(1)
        model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear")).to(device)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
        curves.append([])
        for _ in range(4):
            loss = model(IDS.to(device), labels=IDS.to(device)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curves[-1].append(loss.item())
    assert curves[0] == pytest.approx(curves[1], rel=1e-3)
    assert curves[0][-1] < 0.9 * curves[0][0]


def test_refusals(tmp_path):
    llama = write(tmp_path / "llama.gguf", "llama", tensors_of("llama"))
    config = config_of(llama)
    with pytest.raises(ValueError, match="architecture 'gemma2' has not been verified"):
        ours(write(tmp_path / "gemma.gguf", "gemma2", tensors_of("llama")), config)
    with pytest.raises(ValueError, match="holds a 'qwen2' model, and this one is 'llama'"):
        ours(write(tmp_path / "qwen.gguf", "qwen2", tensors_of("llama")), config)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    with pytest.raises(ValueError, match=r"rotary_emb\.inv_freq.*init_empty_weights"):
        qt.load_gguf(model, llama)
