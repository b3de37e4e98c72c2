"""What every command says of bad arguments and of a full card."""

from pathlib import Path

import numpy as np
import pytest
from command import K, noise, refusal, run_args, write_model
from gguf import GGMLQuantizationType as Type


def test_no_command_overwrites_a_model(model: Path) -> None:
    before = model.read_bytes()
    np.save(x := model.with_name("x.npy"), noise(K))
    assert "overwrite" in refusal("run", model, "w", "--input", x, "--output", model)
    assert "not a sample model" in refusal("sample", model)
    assert model.read_bytes() == before


@pytest.mark.usefixtures("emulation")
def test_every_command_says_when_a_card_is_out_of_memory(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    path = write_model(tmp_path / "m.gguf", {"w": (noise(2048, K), Type.F32)})
    np.save(path.with_name("x.npy"), noise(K))
    commands: list[list[object]] = [run_args(path)[:-2], ["bench", path], ["check", path]]
    for free, words in ((0, ["a CUDA context needs"]), (1, ["needs", "MiB", "free"])):
        monkeypatch.setenv("QJ_EMULATED_GPUS", f"6.1:4:Busy:8192:{free}")
        for command in commands:
            message = refusal(*command, plan="decode tokens=1").splitlines()[-1]
            assert all(word in message for word in [*words, "cuda:0", "stop other programs"]), message


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        ("", 2, "prewarm"),
        ("bench --format q9 --shape 32x32", 2, "Q4_K"),
        ("bench --format f16 --shape 32", 2, "KxN"),
        ("bench --format f16 --shape 32x32 --tokens 0", 2, "token count"),
        ("bench --format f16", 1, "--shape"),
        ("bench --format q4_k --shape 32x32", 1, "multiple of 256"),
        ("check --format f16 --shape 16777216x16777216", 1, "of memory"),
        ("check --prewarm sm_1", 1, "sm_1"),
        ("check --prewarm sm_75 --device cpu", 2, "excludes"),
        ("info --tokens 8", 2, "model"),
        ("check --device tpu", 1, "tpu"),
        ("prewarm --format f16 --shape 32x32 --target cpu --target sm_1", 1, "sm_1"),
        ("cache prune --keep -5", 2, "--keep"),
        ("prewarm no-such.gguf", 1, "No such file"),
    ],
)
def test_bad_arguments(args: str, status: int, cause: str) -> None:
    assert cause in refusal(*args.split(), status=status)


@pytest.mark.parametrize("args", ["info", "check", "check --device", "emit --format f16 --shape 32x32 --target"])
def test_an_empty_value_is_not_taken_for_the_default(args: str) -> None:
    assert "it is empty" in refusal(*args.split(), "", status=2)
