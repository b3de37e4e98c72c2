"""The real NVRTC assembles the kernels for every target, in registers, and from instructions that suit the target.

Emulation replaces every line of PTX, so without a GPU this is the only test that reads them.
"""

import itertools
import json
import os
import random
import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

QUANTJIT = os.environ["QUANTJIT_BIN"]
FULL = os.environ.get("QUANTJIT_TEST_FULL") == "1"
SEED = int(os.environ.get("QUANTJIT_TEST_SEED", "1"))

# The targets in a group have the same instructions, and take turns.
PLAIN, DP4A, TURING, HOPPER = ["sm_60"], ["sm_61", "sm_70"], ["sm_75"], ["sm_90a"]
AMPERE = ["sm_80", "sm_86", "sm_87", "sm_89"]
BLACKWELL = ["sm_100", "sm_103", "sm_110", "sm_120", "sm_121"]
GROUPS = [PLAIN, DP4A, TURING, AMPERE, HOPPER, BLACKWELL]

HALF_ARITHMETIC = r"\b(?:add|sub|mul|fma|neg|abs|min|max|setp?)(?:\.\w+)*\.f16(?:x2)?\b"
FORBIDDEN = {
    "sm_60": rf"{HALF_ARITHMETIC}|dp4a",
    "sm_61": HALF_ARITHMETIC,  # at a 64th of the rate of f32
    "sm_75": r"cp\.async|mbarrier|mma\S*bf16",
}
INSTRUCTIONS = {
    "wgmma with=f16": r"wgmma\S*\.f32\.f16\.f16",
    "wgmma with=bf16": r"wgmma\S*\.f32\.bf16\.bf16",
    "mma with=f16": r"\bmma\S*\.f32\.f16\.f16\.f32",
    "mma with=f16-sums": r"\bmma\S*\.f16\.f16\.f16\.f16",
    "mma with=bf16": r"\bmma\S*\.f32\.bf16\.bf16\.f32",
    "mma with=int8": r"\bmma\S*\.s32\.s8\.s8\.s32",
    "dp4a with=int8": r"dp4a\.s32\.s32",
    "fma with=f32": r"fma\.rn\.f32",
    "decode with=f16": r"\bmma\S*\.f32\.f16\.f16\.f32",
    "decode with=int8": r"dp4a\.s32\.s32",
    "decode with=f32": r"fma\.rn\.f32",
}
DENSE = ["--shape", "4096x12288"]
EXPERTS = ["--shape", "2048x768x128x8"]
PADDED = ["--shape", "2880x12288"]
GATED = ["--activation", "swiglu"]
VARIANTS = {
    "plain": DENSE,
    "gated": DENSE + GATED,
    "experts": EXPERTS,
    "gated-experts": EXPERTS + GATED,
    "gated-mxfp8": [*DENSE, *GATED, "--output-type", "mxfp8"],
}
PLAIN_PATHS = ["decode with=f32", "fma with=f32"]


class Case(NamedTuple):
    target: str
    format: str
    path: str
    tokens: int
    variant: str


def quantjit(*arguments: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"QUANTJIT_LOG": "debug"}
    if arguments[0] == "prewarm":
        environment["QUANTJIT_PREFILL_MODE"] = "cublas"  # adds the kernels of that route
    return subprocess.run([QUANTJIT, *arguments], capture_output=True, text=True, env=environment, check=False)


def paths(target: str, name: str) -> list[str]:
    """Each family and arithmetic that the target has for the format."""
    quantized = name not in ("F32", "F16", "BF16", "MXFP8")  # to integers
    if target in PLAIN + DP4A:
        return ["decode with=int8", "dp4a with=int8"] if quantized and target in DP4A else PLAIN_PATHS
    if target in HOPPER:
        return ["decode with=f16", "wgmma with=f16"] + (["wgmma with=bf16"] if name == "BF16" else [])
    if name == "BF16" and target in TURING:
        return PLAIN_PATHS
    found = ["decode with=f16", "mma with=f16"] + (["mma with=bf16"] if name == "BF16" else [])
    if quantized or name in ("F16", "MXFP8"):
        found.append("mma with=f16-sums")
    if quantized and target != "sm_103":
        found.append("mma with=int8")
    if quantized and target in TURING:
        found += ["decode with=int8", "dp4a with=int8"]  # for cards without tensor cores
    return found


def select_cases() -> list[Case]:
    """Every format meets every family, and every target every path. Every variant meets every path.

    In a full run, every format meets every path in every variant; and in each group of targets, with narrow tiles and
    with wide ones.
    """
    draw = random.Random(SEED)
    names = [entry["name"] for entry in json.loads(quantjit("info", "--json").stdout)["formats"]]
    possible = [
        (group[0], Case(target, name, path, tokens, variant))
        for group, name in itertools.product(GROUPS, names)
        for target in group
        for path in paths(target, name)
        for tokens in ([1, 2, 4] if "decode" in path else [8, 16, 32, 64, 128, 2048])
        for variant in VARIANTS
    ]
    draw.shuffle(possible)
    met: set[tuple[str, ...]] = set()
    chosen = []
    for wanted, (group, case) in itertools.product([4, 3, 2, 1], possible):
        width = "wide" if case.tokens > 32 else "narrow"
        meetings: set[tuple[str, ...]] = {(case.target, case.path, width), (case.variant, case.path, width)}
        if FULL:
            meetings |= {(group, case.format, case.path, width), (case.format, case.path, case.variant)}
        else:
            meetings.add((case.format, case.path.split()[0]))
        if len(meetings - met) >= wanted:
            met |= meetings
            chosen.append(case)
    # Rows of 2880 end in the middle of a tile, which wgmma then cuts short.
    padded = itertools.product(["MXFP4", "Q8_0", "Q5_1", "MXFP8"] if FULL else ["MXFP4"], [48, 96, 192])
    return sorted(chosen + [Case("sm_90a", name, "wgmma with=f16", tokens, "padded") for name, tokens in padded])


CASES = select_cases()
Assembled = dict[Case, Future[subprocess.CompletedProcess[str]]]


def assemble(case: Case) -> subprocess.CompletedProcess[str]:
    """For a target such as sm_75, NVRTC assembles a cubin too, and the log has the assembler's report."""
    types = ["--input-type", "bf16"] if case.path.endswith("bf16") else []
    tokens = case.tokens * (8 if "experts" in case.variant and "decode" not in case.path else 1)  # to fill their tiles
    problem = ["--format", case.format, *VARIANTS.get(case.variant, PADDED), "--tokens", str(tokens), *types]
    return quantjit("emit", *problem, "--plan", case.path, "--target", case.target, "--as", "ptx")


@pytest.fixture(scope="module")
def assembled(request: pytest.FixtureRequest) -> Iterator[Assembled]:
    """Of the cases that are to run, on all cores."""
    asked = [item.callspec.params.get("case") for item in request.session.items if hasattr(item, "callspec")]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield {case: pool.submit(assemble, case) for case in asked if isinstance(case, Case)}
        pool.shutdown(cancel_futures=True)


def check_ran(result: subprocess.CompletedProcess[str], target: str) -> None:
    if target.startswith("sm_110") and "no usable NVRTC" in result.stderr:
        pytest.skip("sm_110 needs NVRTC 13")
    assert result.returncode == 0, result.stderr


def check_no_spills(report: str) -> set[str]:
    """Returns the kinds of kernel in the report."""
    kernels = re.findall(r"Function properties for (\w+)\s.*?(\d+) bytes spill stores", report, re.DOTALL)
    assert kernels
    spills = [f"{name} spills {count} bytes" for name, count in kernels if count != "0"]
    assert not spills, ", ".join(spills)
    return {name.split("_")[0] for name, _ in kernels}


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)).replace(" with=", "-"))
def test_matmul_keeps_to_its_registers_and_instructions(case: Case, assembled: Assembled) -> None:
    result = assembled[case].result()
    check_ran(result, case.target)
    check_no_spills(result.stderr)
    assert "Performance Loss" not in result.stderr
    if case.target in HOPPER + BLACKWELL and not case.format.startswith("IQ"):  # a grid is constant, and may be read so
        assert "ld.global.nc" not in result.stdout  # such a load may move ahead of the wait for the previous kernel
    assert re.search(INSTRUCTIONS[case.path], result.stdout) is not None
    if case.target in FORBIDDEN:
        assert set(re.findall(FORBIDDEN[case.target], result.stdout)) == set()
    if case.path.split()[0] in ("dp4a", "fma") or case.path in ("decode with=int8", "decode with=f32"):
        assert set(re.findall(r"\bmma\.", result.stdout)) == set()


TCGEN05_COMPILERS = [("sm_100a", 13), ("sm_100", 12), ("sm_103a", 13), ("sm_103", 12), ("sm_110a", 13)]


@pytest.mark.parametrize(("target", "major"), TCGEN05_COMPILERS)
def test_tcgen05_keeps_to_its_registers(target: str, major: int, monkeypatch: pytest.MonkeyPatch) -> None:
    """The first two have every kernel, and the others the one that a feed-forward block begins with."""
    if major == 12:
        monkeypatch.setenv("QUANTJIT_NVRTC", str(Path(QUANTJIT).parents[1] / "cuda-12/nvidia"))
    problem = ["--format", "MXFP8", *DENSE, "--tokens", "2048", "--target", target, "--as", "ptx"]
    kernels = list(itertools.product(["mxfp8", "f32", "f16", "bf16"], [GATED, []]))
    for output, gating in kernels if FULL or "100" in target else kernels[:1]:
        result = quantjit("emit", *problem, *gating, "--output-type", output)
        check_ran(result, target)
        assert check_no_spills(result.stderr) == {"tcgen05"}
        assert re.search(rf"\.target {target.rstrip('a')}a\b", result.stdout) is not None
        assert "tcgen05.mma.cta_group::2.kind::mxf8f6f4.block_scale" in result.stdout
        assert major == 13 or "release 12.9" in result.stdout


def test_the_kernel_before_tcgen05_keeps_to_its_registers(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("QUANTJIT_PLAN", "tcgen05")
    result = quantjit("prewarm", "--format", "MXFP8", "--shape", "128x256", "--types", "mxfp8", "--target", "sm_100a")
    check_ran(result, "sm_100a")
    assert check_no_spills(result.stderr) >= {"realign", "tcgen05"}


@pytest.mark.parametrize("target", ["sm_120", "sm_121"])
@pytest.mark.parametrize("path", ["decode", "mma"])
def test_bulk_copies_make_no_call_into_the_driver(target: str, path: str) -> None:
    """Such a call costs an RTX 5090 gigabytes of stack (NVIDIA/cccl 6302, tilelang 2052)."""
    problem = ["--format", "Q4_0", "--shape", "256x16", "--tokens", "8", "--plan", f"{path} with=f16"]
    command = [QUANTJIT, "emit", *problem, "--target", target, "--as"]
    assert b"cp.async.bulk.shared" in subprocess.check_output([*command, "ptx"])
    assert b"__cuda_syscall" not in subprocess.check_output([*command, "cubin"])


@pytest.mark.parametrize("target", [group[-1] for group in GROUPS])
def test_every_other_kernel_keeps_to_its_registers(target: str) -> None:
    problem = ["--format", "IQ3_S", "--shape", "256x16", "--layout", "packed,unpacked" if FULL else "unpacked"]
    result = quantjit("prewarm", *problem, "--operation", "matmul,pack,unpack,dequantize", "--target", target)
    check_ran(result, target)
    kinds = check_no_spills(result.stderr)
    assert kinds >= {"decode", "stage", "reduce", "pack", "unpack", "dequantize", "expand", "finish"}


@pytest.mark.parametrize("target", [group[-1] for group in GROUPS] if FULL else HOPPER)
def test_gated_sums_are_reduced_in_registers(target: str) -> None:
    result = quantjit("prewarm", "--format", "Q4_0", "--shape", "256x16", *GATED, "--target", target)
    check_ran(result, target)
    assert "reduce" in check_no_spills(result.stderr)


@pytest.mark.parametrize("target", [group[-1] for group in GROUPS] if FULL else TURING)
def test_the_kernels_around_experts_keep_to_their_registers(target: str) -> None:
    """Up starts in the middle of a tile, so the activation has a kernel of its own."""
    problem = ["--format", "Q4_0", "--shape", "7168x24x64x22", *GATED, "--fused-weight", "--combine"]
    result = quantjit("prewarm", *problem, "--target", target)
    check_ran(result, target)
    assert check_no_spills(result.stderr) >= {"route", "stage", "activate", "combine"}


@pytest.mark.parametrize(("target", "tokens"), [("sm_61", 2), ("sm_75", 1), ("sm_86", 4), ("sm_90a", 1), ("sm_120", 2)])
def test_siblings_share_a_kernel_that_keeps_to_its_registers(target: str, tokens: int) -> None:
    """A block indexes its arguments, which must not make it copy them to its stack."""
    problem = ["--format", "Q4_K", "--shape", "4096x4096", "--siblings", "IQ3_S:1024,Q6_K:1024"]
    result = quantjit("emit", *problem, "--plan", f"decode tokens={tokens}", "--target", target, "--as", "ptx")
    check_ran(result, target)
    assert check_no_spills(result.stderr) == {"siblings"}
    assert re.findall(r"(\d+) bytes stack frame", result.stderr) == ["0"]
