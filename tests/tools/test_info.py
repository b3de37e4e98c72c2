"""`quantjit info`, on this machine and on emulated cards."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import pytest
from command import K, noise, quantjit, write_model
from gguf import GGMLQuantizationType as Type


@pytest.mark.usefixtures("emulation")
def test_info_shows_each_cards_target_class_and_compiler(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("QJ_EMULATED_GPUS", "5.2:4:Tesla M40,6.1:4:Tesla P40,8.6:4:GeForce RTX 3090")
    maxwell, pascal, ampere, _ = json.loads(quantjit("info", "--json").stdout)["devices"]
    assert [(card["target"], card["nvrtc"]["version"][:2]) for card in (pascal, ampere)] == [
        ("sm_61", "12"),
        ("sm_86", "13"),
    ]
    text = quantjit("info").stdout
    assert maxwell["problem"] in text
    assert "GeForce RTX 3090 (sm_86, class GeForce)" in text
    assert "for cuda:1, 12." in text
    assert "(compute_75, class GeForce)" in quantjit("info", target="compute_75").stdout


@pytest.mark.usefixtures("emulation")
def test_info_fits_a_model_to_each_card(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    matrix, experts = (noise(1009, K), Type.F32), (noise(2, 3, K), Type.F32)
    tensors = {"a": matrix, "b": matrix, "experts": experts, "ids": (np.zeros(2, np.int32), Type.I32)}
    path = write_model(tmp_path / "m.gguf", tensors)
    monkeypatch.setenv("QJ_EMULATED_GPUS", "8.6:4:Roomy:8192:64,6.1:4:Busy:8192:1,7.5:4:Full:8192:0,3.5:4:Old")

    def memory(*more: object) -> dict[str, Any]:
        return dict(json.loads(quantjit("info", path, "--json", *more, no_compile=1).stdout)["memory"])

    roomy, busy, full, old = memory()["gpus"]
    assert [card["fits"] for card in (roomy, busy, full, old)] == [True, False, False, False]
    assert (roomy["free_bytes"], busy["free_bytes"]) == (64 << 20, 1 << 20)
    assert roomy["weight_bytes"] == 4 * K * (2 * 1024 + 2 * 3)  # rows are padded to tiles of 16
    assert roomy["needed_bytes"] == roomy["weight_bytes"] + roomy["workspace_bytes"]
    assert "out of memory" in full["problem"]
    assert "no kernels" in old["problem"]
    crowded = memory("--tokens", 1 << 20)["gpus"][0]
    assert crowded["workspace_bytes"] >= K << 20
    assert not crowded["fits"]

    text = quantjit("info", path).stdout
    for words in ("512 tokens", "(Roomy): fits", "(Busy): does not fit", "KV cache", "1 tensor whose type"):
        assert words in text


def test_info_lists_formats_as_gguf_defines_them() -> None:
    formats = json.loads(quantjit("info", "--json").stdout)["formats"]
    text = quantjit("info").stdout
    assert formats
    assert "QUANTJIT_CACHE_DIR" in text
    known = {kind.value: (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    known[1000] = ("MXFP8", 32, 33)  # which GGUF cannot hold
    known[42] = ("Q2_0", 64, 18)  # from ggml's source, as the package is older than it
    for entry in formats:
        assert entry["name"] in text
        assert (entry["name"], entry["block_weights"], entry["block_bytes"]) == known[entry["id"]]


@pytest.mark.usefixtures("emulation")
def test_info_gives_tcgen05s_verdict_where_a_card_has_it(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("QJ_EMULATED_GPUS", "10.0:4:B200,9.0:4:H100,10.0:4:Full:8192:0")
    blackwell, hopper, full, _ = json.loads(quantjit("info", "--json").stdout)["devices"]
    assert (blackwell["tcgen05"], hopper.get("tcgen05")) == ("unchecked", None)
    assert "out of memory" in full["tcgen05"]
    assert "tcgen05 unchecked" in next(line for line in quantjit("info").stdout.splitlines() if "cuda:0: B200" in line)
