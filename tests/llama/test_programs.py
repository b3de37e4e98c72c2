"""llama.cpp's own programs, with the backend and without. They take minutes to build, so this is for --full."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ggml_host as host
import gguf
import numpy as np
import pytest

pytestmark = [
    host.needs_llama_cpp,
    pytest.mark.skipif(os.environ.get("QUANTJIT_TEST_FULL") != "1", reason="llama.cpp's programs are built for --full"),
]
Json = dict[str, Any]
WIDTH, LAYERS, EXPERTS, TOKENS = 256, 2, 4, 259
# The cases with a side of thousands, or hundreds of experts, spend most of their time on making weights.
QUANTIZED = r"^(?!.*\b(n_mats=\d{3}|[mnk]=\d{4})).*type(_a)?=(q|iq|tq|mxfp|nvfp)"
LOAD_ON_CPU = ["-ot", "quantjit=CPU"]
SMALL_Q4_0 = r"type(_a)?=q4_0,.*\bm=\d\d?,n=\d\d?,k=256"
CARDS = host.emulated_cards("9.0:2:NVIDIA H100,9.0:2:NVIDIA H100")


@pytest.fixture(scope="module", autouse=True)
def _programs() -> None:
    targets = ["test-backend-ops", "llama-quantize", "llama-perplexity", "llama-server"]
    subprocess.run(["cmake", "--build", host.PROGRAMS.parent, "--target", *targets], check=True)


def environment(ours: bool, cards: Path | None = None) -> dict[str, str]:
    """ggml loads its CUDA backend from the current folder, which `cards` is to be."""
    settings = {"GGML_BACKEND_PATH": str(host.BACKEND), "QUANTJIT_TRACE": "1"} if ours else {}
    return os.environ | settings | (CARDS if cards else {})


def run(program: str, *args: object, ours: bool = False, cards: Path | None = None) -> str:
    command = [str(host.PROGRAMS / program), *map(str, args)]
    result = subprocess.run(command, cwd=cards, env=environment(ours, cards), capture_output=True, check=False)
    output = (result.stdout + result.stderr).decode(errors="replace")
    assert result.returncode == 0, output[-4000:]
    return output


@pytest.fixture(scope="module")
def cards(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("cards")
    (folder / "libggml-cuda.so").symlink_to(host.CUDA)
    return folder


def save(writer: gguf.GGUFWriter, tensors: dict[str, Sequence[int]], spread: float) -> None:
    random = np.random.default_rng(1)
    for name, shape in tensors.items():
        values = random.normal(name.endswith("norm.weight"), spread, shape)
        is_exact = len(shape) == 1 or "gate_inp" in name
        writer.add_tensor(name, values.astype(np.float32 if is_exact else np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(path: Path, has_experts: bool) -> None:
    """A Llama or Mixtral of noise, whose tokens are bytes."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([gguf.TokenType.UNKNOWN] + [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.BYTE] * 256)
    layer: dict[str, Sequence[int]] = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    layer |= {f"attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
    if has_experts:
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(2)
        layer |= {f"ffn_{part}_exps": (EXPERTS, WIDTH, WIDTH) for part in ("gate", "up", "down")}
        layer["ffn_gate_inp"] = (EXPERTS, WIDTH)
    else:
        layer |= {f"ffn_{part}": (WIDTH, WIDTH) for part in ("gate", "up", "down")}
    tensors = {f"blk.{i}.{name}.weight": shape for i in range(LAYERS) for name, shape in layer.items()}
    save(writer, {"token_embd.weight": (TOKENS, WIDTH), "output_norm.weight": (WIDTH,), **tensors}, 0.06)


@pytest.fixture(scope="module")
def models(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("models")
    for name in ("dense", "experts"):
        write_model(folder / f"{name}-f16.gguf", name == "experts")
        run("llama-quantize", folder / f"{name}-f16.gguf", folder / f"{name}.gguf", "Q4_K_M")
    adapter = gguf.GGUFWriter(folder / "adapter.gguf", "llama")
    adapter.add_type("adapter")
    adapter.add_string("adapter.type", "lora")
    adapter.add_float32("adapter.lora.alpha", 8)
    names = [f"blk.0.{part}.weight" for part in ("attn_q", "attn_v", "ffn_up", "ffn_down")]
    halves = {"lora_a": (8, WIDTH), "lora_b": (WIDTH, 8)}
    save(adapter, {f"{name}.{half}": shape for name in names for half, shape in halves.items()}, 0.2)
    (folder / "text").write_bytes(bytes(np.random.default_rng(1).integers(33, 127, 300, np.uint8)))
    return folder


def test_backend_ops_on_the_cpu() -> None:
    output = run("test-backend-ops", "-b", "CPU", "-o", "MUL_MAT.*", "-p", QUANTIZED, ours=True)
    ran = host.launches(output)
    assert len(ran) >= 2500 and sum("glu" in one for one in ran) >= 900


def test_backend_ops_on_an_emulated_card(cards: Path) -> None:
    output = run("test-backend-ops", "-b", "CUDA0", "-o", "MUL_MAT.*", "-p", SMALL_Q4_0, ours=True, cards=cards)
    ran = host.launches(output)
    assert len(ran) >= 20 and sum("glu" in one for one in ran) >= 10


def predictions(model: Path, *args: str, ours: bool = False, cards: Path | None = None) -> tuple[host.Array, str]:
    """Log probabilities, as llama-perplexity saves them: after its header and tokens, in 16 bits with a scale."""
    saved, text = model.with_name("logits"), ["-f", model.with_name("text"), "-c", 64, "-b", 64, "-t", 1]
    output = run("llama-perplexity", "-m", model, *text, "--save-all-logits", saved, *args, ours=ours, cards=cards)
    context, tokens, chunks = np.fromfile(saved, np.int32, 3, offset=8)
    row = np.dtype([("scale", "f4", 1), ("least", "f4", 1), ("steps", "u2", tokens + tokens % 2)])
    rows = np.fromfile(saved, row, offset=20 + 4 * context * chunks)
    return rows["least"] + rows["scale"] * rows["steps"][:, :tokens], output


@pytest.mark.parametrize(
    ("name", "options", "devices"),
    [
        ("dense", "-ot quantjit=CPU", "cpu"),
        ("experts", "-ot quantjit=CPU", "cpu"),
        ("dense", "--device CUDA0", "cuda:0"),
        ("dense", "--device CUDA0 -ngl 2 --no-op-offload", "cpu cuda:0"),
        ("dense", "--device CUDA0,CUDA1 -sm none -mg 1 --load-mode none", "cuda:1"),
        ("dense", "--device CUDA0 -ot ffn_down=CPU --no-op-offload", "cpu cuda:0"),
        ("experts", "--device CUDA0,CUDA1 -ts 1,2", "cuda:0 cuda:1"),
        ("experts", "--device CUDA0 -ncmoe 2", "cpu cuda:0"),
    ],
)
def test_divergence_is_no_worse(models: Path, cards: Path, name: str, options: str, devices: str) -> None:
    """The KL divergence from the f16 model. Rounding is noise on both sides."""
    exact, stock = (predictions(models / file)[0] for file in (f"{name}-f16.gguf", f"{name}.gguf"))
    on_cards = cards if "CUDA" in options else None
    ours, output = predictions(models / f"{name}.gguf", *options.split(), ours=True, cards=on_cards)
    assert 0 < np.sum(np.exp(exact) * (exact - ours)) <= 1.1 * np.sum(np.exp(exact) * (exact - stock))
    assert {one.split()[0] for one in host.launches(output)} == set(devices.split())
    assert ("the CPU takes" in output) == ("-ncmoe" in options)


class Server:
    def __init__(self, port: int) -> None:
        self.address = f"http://127.0.0.1:{port}"

    def ask(self, path: str, request: Json | None = None) -> Json:
        data = json.dumps(request).encode() if request else None
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.address + path, data) as reply:
            return dict(json.load(reply))

    def complete(self, seed: int, count: int) -> Json:
        prompt = np.random.default_rng(seed).integers(3, TOKENS, 20).tolist()
        letters = {"grammar": "root ::= [a-z]{40}"}  # other bytes would not be text
        request = {"prompt": prompt, "n_predict": count, "temperature": 0, "n_probs": TOKENS, "cache_prompt": False}
        return self.ask("/completion", request | letters)

    def first_logits(self, seed: int) -> host.Array:
        reply = self.complete(seed, 8)
        assert reply["tokens_predicted"] == 8
        by_token = sorted(reply["completion_probabilities"][0]["top_logprobs"], key=lambda one: one["id"])
        logits = np.array([one["logprob"] for one in by_token])
        return np.asarray(logits - logits.mean())


@contextlib.contextmanager
def serving(models: Path, *args: object, ours: bool) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["-m", models / "dense.gguf", "--port", port, "-t", 1, "-np", 4, "-c", 1024, *LOAD_ON_CPU, *args]
    command, log = [str(host.PROGRAMS / "llama-server"), *map(str, options)], models / "server.log"
    with log.open("w") as file, subprocess.Popen(command, env=environment(ours), stdout=file, stderr=file) as process:
        try:
            while True:
                assert process.poll() is None, log.read_text(errors="replace")
                with contextlib.suppress(OSError):
                    Server(port).ask("/health")
                    break
                time.sleep(0.1)
            yield Server(port)
        finally:
            process.terminate()
    assert bool(host.launches(log.read_text(errors="replace"))) == ours


def test_the_server_answers_in_parallel_and_with_an_adapter(models: Path) -> None:
    def logits(*args: object, ours: bool) -> host.Array:
        with serving(models, *args, ours=ours) as server, ThreadPoolExecutor(4) as pool:
            return np.array(list(pool.map(server.first_logits, range(4))))

    def nmse(a: host.Array, b: host.Array) -> float:
        return float(np.sum((a - b) ** 2) / np.sum(b**2))

    adapter = ["--lora", models / "adapter.gguf"]
    plain, adapted = logits(ours=False), logits(*adapter, ours=False)
    limit = 10 * host.NMSE_LIMIT  # for a chain of that many matmuls
    assert nmse(logits(ours=True), plain) < limit
    assert nmse(logits(*adapter, ours=True), adapted) < limit < nmse(plain, adapted) / 10


def test_speculation_changes_no_text(models: Path) -> None:
    with serving(models, ours=True) as server:
        expected = server.complete(1, 12)["content"]
    with serving(models, "-md", models / "dense.gguf", "--spec-type", "draft-simple", ours=True) as server:
        reply = server.complete(1, 12)
    assert reply["content"] == expected and reply["timings"]["draft_n"] > 0
