"""Completion, by pressing Tab in real shells."""

import os
import pty
import re
import select
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from command import commands, quantjit, refusal, weights, write_model
from gguf import GGMLQuantizationType as Type

# Each starts a shell with our script, in which Ctrl-T prints the line and empties it.
SHELLS = {
    "bash": (
        ["--norc", "--noprofile", "-i"],
        (
            'eval "$(quantjit completion bash)"; '
            r"""bind -x '"\C-t": printf "<%s>\n" "line=$READLINE_LINE"; READLINE_LINE='"""
        ),
    ),
    "zsh": (
        ["--no-rcs", "-i"],
        (
            "autoload -U compinit; compinit -uD; source <(quantjit completion zsh); "
            r"""show() { printf '<%s>\n' "line=$BUFFER"; BUFFER= }; zle -N show; bindkey '^T' show"""
        ),
    ),
    "fish": (
        ["--no-config", "-i"],
        r"""quantjit completion fish | source; bind \ct 'printf "<%s>\n" line=(commandline); commandline ""'""",
    ),
}


def offers(*words: object) -> list[str]:
    return [line.split("\t")[0] for line in quantjit("__complete", *words).stdout.splitlines()]


@pytest.fixture(scope="module")
def home(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("home")
    write_model(folder / "my model.gguf", dict.fromkeys(["output.weight", "odd$(true)", "odd name"], weights(Type.F32)))
    (folder / "activations.npy").touch()
    return folder


@pytest.fixture(scope="module", params=SHELLS)
def terminal(request: pytest.FixtureRequest, home: Path) -> Iterator[int]:
    options, setup = SHELLS[request.param]
    ours, theirs = pty.openpty()
    path = f"{Path(os.environ['QUANTJIT_BIN']).parent}:{os.environ['PATH']}"
    variables = {"HOME": str(home), "PATH": path, "TERM": "dumb", "LC_ALL": "C.UTF-8"}
    command = ["setsid", "--ctty", request.param, *options]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=home, env=variables) as shell:
        try:
            os.close(theirs)
            os.write(ours, f"{setup}; printf '<%s>\\n' line=ready\n".encode())
            assert shown(ours) == "ready"
            yield ours
        finally:
            shell.kill()
            os.close(ours)


def shown(terminal: int) -> str:
    seen = ""
    while not (found := re.search(r"<line=(.*)>", seen)):
        assert select.select([terminal], [], [], 60)[0], seen
        seen += os.read(terminal, 4096).decode(errors="replace")
    return found[1].rstrip()


@pytest.mark.parametrize(
    ("typed", "added"),
    [
        ("pre", "warm"),
        ("cache ex", "port"),
        ("bench --cand", "idates"),
        ("bench --format Q8", "_0"),
        ("bench --format Q4_K,IQ4_X", "S"),
        ("bench --format=NVF", "P4"),
        ("check --types f16:bf", "16"),
        ("prewarm --target sm_90", "a"),
        ("emit --as ll", "vm-ir"),
        ("run --input act", "ivations.npy"),
        ("run --input=act", "ivations.npy"),
        ("info my", r"\ model.gguf"),
        (r"run my\ model.gguf o", "utput.weight"),
        (r"check ~/'my model.gguf' --tensor out", "put.weight"),
        ("bench --tokens act", ""),
    ],
)
def test_tab(terminal: int, typed: str, added: str) -> None:
    os.write(terminal, f"quantjit {typed}\t\x14".encode())
    assert shown(terminal) == f"quantjit {typed}{added}"


@pytest.mark.parametrize("command", commands(), ids=" ".join)
def test_the_options_offered_are_those_of_help(command: tuple[str, ...]) -> None:
    documented = re.findall(r"^ +(?:-h, ?)?(--[\w-]+)", quantjit(*command, "--help").stdout, re.MULTILINE)
    assert offers(*command, "--") == documented


def test_values() -> None:
    assert {kind.name for kind in Type if "Q" in kind.name} - {"Q8_1", "Q8_K"} <= set(offers("emit", "--format", ""))
    assert offers("emit", "--format", "q6") == ["Q6_K"]
    assert offers("bench", "--types", "f32,f16:") == [f"f32,f16:{name}" for name in ("f32", "f16", "bf16", "mxfp8")]
    assert offers("emit", "--format", "Q4_K,") == []
    assert offers("completion", "") == list(SHELLS)
    assert "cpu" in offers("check", "--device", "")


def test_what_would_be_refused_is_not_offered() -> None:
    assert offers("check", "--device", "cpu", "--prew") == []
    assert offers("check", "--device=cpu", "--dev") == []
    assert offers("check", "--format", "Q4_K", "--form") == ["--format"]


def test_lines_that_make_no_sense() -> None:
    assert offers("check", "--no-such", "-", "--", "--nor=this") == []
    assert "no-such.gguf" in refusal("__complete", "run", "no-such.gguf", "")
    assert "bash" in refusal("completion", "csh", status=2)
