"""What happens as a process starts: the host's release, the cache, failed compilations, and where weights are put."""

import ctypes
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from ctypes import c_bool, c_char_p
from pathlib import Path

import ggml_host as host
import gguf
import layer_graphs as layers
import pytest
from ggml_host import Engine, call

pytestmark = host.needs_llama_cpp
CARD = host.emulated_cards("9.0:2:NVIDIA H100")


def in_new_process(function: Callable[[], None], settings: dict[str, str]) -> str:
    """Gives its stderr."""
    command = [sys.executable, "-B", "-c", f"import test_startup; test_startup.{function.__name__}()"]
    environment = os.environ | settings
    result = subprocess.run(
        command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stderr


def whole_layer(e: Engine) -> list[int]:
    return [*layers.attention(e), *layers.feed_forward(e), *layers.experts(e)]


def serve() -> None:
    """On the CPU; and if there is a card, on that, with the experts there and in host memory."""
    reference = Engine([host.new_backend("CPU")])
    has_card = "QJ_EMULATED_GPUS" in os.environ and host.load(host.CUDA)
    host.load(host.BACKEND)
    engines = [Engine([host.new_backend("CPU")])]
    if has_card:
        homes = [lambda _: "CUDA0", lambda name: "CPU" if "_exps" in name else "CUDA0"]
        engines += [Engine([host.new_backend("CUDA0"), host.new_backend("CPU")], home) for home in homes]
    for tokens in (32, 1):
        expected = reference.build(whole_layer, tokens).run()
        for engine in engines:
            host.assert_close(engine.build(whole_layer, tokens).run(), expected)


def serve_as_other_release() -> None:
    ctypes.CDLL(str(host.FOLDER / "libqj_llama_other_release.so"), ctypes.RTLD_GLOBAL)
    serve()


@pytest.mark.parametrize(
    ("other", "is_refused"), [("version", True), ("commit", True), ("dirt", False), ("no git", False)]
)
def test_only_the_release_that_it_was_built_for_is_adopted(other: str, is_refused: bool) -> None:
    version, commit = (call(name, gives=c_char_p).decode() for name in ("version", "commit"))
    commits = {"commit": "0123abc", "dirt": commit.split("-")[0] + "-dirty", "no git": "unknown"}
    release = {
        "QJ_HOST_VERSION": "0.1.2" if other == "version" else version,
        "QJ_HOST_COMMIT": commits.get(other, commit),
    }
    log = in_new_process(serve_as_other_release, release | {"QUANTJIT_TRACE": "1"})
    refusal = f"and the program has {release['QJ_HOST_VERSION']} ({release['QJ_HOST_COMMIT']})"
    assert (refusal in log, bool(host.launches(log))) == (is_refused, not is_refused)


def test_kernels_that_cannot_be_had_give_one_warning_for_each_device(tmp_path: Path) -> None:
    log = in_new_process(serve, CARD | {"QUANTJIT_CACHE_DIR": str(tmp_path), "QUANTJIT_NO_COMPILE": "1"})
    assert re.findall(r"warning: (\w+): llama.cpp's own kernels run", log) == ["CPU", "CUDA0"]
    assert "CUDA0: 0 of 9 quantized weights" in log


def write_layer(path: Path) -> None:
    """The tensors of `whole_layer`, from the graph itself."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_expert_used_count(layers.TOP_K)

    class Recorder(Engine):
        def weight(self, name: str, kind: str, *shape: int) -> int:
            is_new, tensor = name not in self.weights, super().weight(name, kind, *shape)
            if is_new and kind != "f32":
                rows = host.read(tensor).reshape(*shape[:0:-1], -1)
                writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType[kind.upper()])
            return tensor

    Recorder([host.new_backend("CPU")]).build(whole_layer, 1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def test_nothing_compiles_after_a_prewarm(tmp_path: Path) -> None:
    model = tmp_path / "model.gguf"
    write_layer(model)
    settings = CARD | {"QUANTJIT_CACHE_DIR": str(tmp_path / "cache"), "QUANTJIT_CPU_SHARE": "0.5"}
    prewarm = [os.environ["QUANTJIT_BIN"], "prewarm", str(model), "--json"]
    report = json.loads(subprocess.check_output(prewarm, env=os.environ | settings))
    assert list(report["targets"]) == ["sm_90a", "cpu"]
    log = in_new_process(serve, settings | {"QUANTJIT_NO_COMPILE": "1", "QUANTJIT_TRACE": "1"})
    assert "own kernels" not in log and "compiling" not in log
    assert "CUDA0: 9 of 9 quantized weights" in log and re.search("the CPU takes [1-9]", log)


def test_a_cold_start_shows_its_progress(tmp_path: Path) -> None:
    assert len(re.findall(r"compiling \d+ kernels", in_new_process(serve, {"QUANTJIT_CACHE_DIR": str(tmp_path)}))) == 1


def offer_a_weight_for_repacking() -> None:
    """As llama.cpp's loader does. A weight that no such buffer type takes stays in the mapped file."""
    device, context = call("backend_dev_by_name", "CPU"), host.new_context()
    address = call(
        "backend_reg_get_proc_address", call("backend_dev_backend_reg", device), "ggml_backend_dev_get_extra_bufts"
    )
    types = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)(device)
    weight = host.new_tensor(context, host.quantized_types()["q4_0"], "w", (256, 64))
    node = call("mul_mat", context, weight, host.new_tensor(context, host.F32, "x", (256, 512)))

    def is_taken_by(memory: int) -> bool:
        host.buffer_of(weight).value = call("backend_buft_alloc_buffer", memory, 0)
        return bool(call("backend_dev_supports_op", device, node, gives=c_bool))

    assert is_taken_by(types[0])
    assert host.load(host.BACKEND)
    assert not is_taken_by(types[0]) and is_taken_by(call("backend_cpu_buffer_type"))


def test_our_weights_are_not_repacked() -> None:
    in_new_process(offer_a_weight_for_repacking, {})
