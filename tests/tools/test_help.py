"""Every command's --help ends with examples, and they all run."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from command import K, commands, noise, quantjit, weights, write_model
from gguf import GGMLQuantizationType as Type


def examples(command: tuple[str, ...]) -> list[list[str]]:
    _, found, text = quantjit(*command, "--help").stdout.partition("\nExamples:\n")
    assert found
    return [shlex.split(line) for line in re.findall(r"^  quantjit (.*)", text, re.MULTILINE)]


@pytest.mark.parametrize("command", commands(), ids=" ".join)
def test_examples_run(command: tuple[str, ...], tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    if command[:1] == ("cache",):  # which must not prune the one that the others share
        monkeypatch.setenv("QUANTJIT_CACHE_DIR", str(tmp_path / "cache"))
        quantjit("cache", "export", "kernels.qjk")
    write_model(Path("model.gguf"), {f"blk.0.ffn_{part}.weight": weights(Type.Q8_0) for part in ("gate", "up", "down")})
    np.save("x.npy", noise(3, K))

    lines = examples(command)
    assert lines
    for words in lines:
        assert tuple(words[: len(command)]) == command
        # One plan in place of a GPU's dozen, to save compiling.
        result = quantjit(*words, status=0, **({"plan": "decode tokens=1"} if "sm_86" in words else {}))
        assert result.stdout or result.stderr or Path(words[words.index("--output") + 1]).stat().st_size > 0
