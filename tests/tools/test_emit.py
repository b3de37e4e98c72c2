"""`quantjit emit`."""

import json
import re

import pytest
from command import quantjit, refusal


def test_emit() -> None:
    problem = ["emit", "--format", "q4_k", "--shape", "4096x4096", "--tokens", 1]
    assert "define " in quantjit(*problem, "--target", "cpu", "--as", "llvm-ir").stdout
    assert "Q4_K" in quantjit(*problem, "--target", "sm_90a", "--as", "source", no_compile=1).stdout
    for form in ("ptx", "cubin"):
        assert "QUANTJIT_NO_COMPILE" in refusal(*problem, "--target", "sm_90a", "--as", form, no_compile=1)
    assert ".target sm_90a" in quantjit(*problem, "--target", "sm_90a", "--as", "ptx").stdout
    assert ".target sm_75" in quantjit(*problem, "--target", "compute_75", "--as", "ptx").stdout
    assert "sm_75 has one" in refusal(*problem, "--target", "compute_75", "--as", "cubin")


def test_emit_serves_every_target_and_format() -> None:
    machine = json.loads(quantjit("info", "--json").stdout)
    targets = [target for target in machine["targets"] if target.startswith(("sm_", "compute_"))]
    for index, entry in enumerate(machine["formats"]):
        problem = ["--format", entry["name"], "--shape", "4096x4096", "--tokens", (1, 8, 512)[index % 3]]
        source = quantjit("emit", *problem, "--target", targets[index % len(targets)]).stdout
        assert f"_{entry['name']}_" in source.partition("QJ_KERNEL(")[2]


def test_emit_follows_the_settings() -> None:
    def kernel(**settings: object) -> str:
        problem = ["--format", "q4_k", "--shape", "4096x4096", "--tokens", 2048, "--target", "sm_75"]
        return quantjit("emit", *problem, status=0, **settings).stdout.partition("QJ_KERNEL(")[2]

    assert kernel().startswith("mma")
    assert kernel(card="GeForce GTX 1660").startswith("dp4a")
    assert kernel(card="GeForce GTX 1660", int8=0).startswith("fma")


def test_emit_gives_all_that_a_cpu_runs_as_one_module() -> None:
    def functions(*more: object) -> list[str]:
        text = quantjit("emit", "--format", "q8_0", "--target", "cpu", *more, int8=0).stdout
        symbols = re.findall(r"^(?:define void |declare [^@]*)?@([\w.]+)", text, re.MULTILINE)
        assert len(symbols) == len(set(symbols))
        assert set(symbols) == set(re.findall(r"@([\w.]+)", text))
        return [re.sub(r"_\d+x\d+_f32", "", name) for name in symbols if not name.startswith(("llvm", "table", "act"))]

    gated = ["--shape", "256x64x4x2", "--activation", "swiglu", "--up-format", "iq4_nl", "--output-type", "bf16"]
    multiplies = ["stream_Q8_0_256_routed", "stream_IQ4_NL_256_routed"]
    assert functions(*gated) == [*multiplies, "gated_epilogue_to_bf16"]
    assert functions(*gated, "--combine") == [*multiplies, "gated_epilogue_to_f32", "combine_to_bf16"]
    siblings = ["--shape", "256x256", "--siblings", "Q8_0:256,F16:1", "--tokens", 512]
    assert functions(*siblings) == ["panel_Q8_0_256", "stream_F16_256", "epilogue_to_f32"]
    assert functions(*siblings, "--plan", "host-panel") == ["panel_Q8_0_256", "panel_F16_256", "epilogue_to_f32"]


def test_emit_says_when_a_gated_matmul_is_not_fused() -> None:
    gated = ["emit", "--format", "q4_k", "--shape", "256x64", "--activation", "swiglu", "--target", "sm_90a"]
    assert not quantjit(*gated).stderr
    assert re.match(r"Not fused.*different formats", quantjit(*gated, "--up-format", "q6_k").stderr)


def test_only_quantize_is_emitted_without_a_format() -> None:
    problem = ["emit", "--shape", "256x1", "--target", "cpu"]
    assert "define void @quantize_f16" in quantjit(*problem, "--operation", "quantize", "--input-type", "f16").stdout
    assert "--format" in refusal(*problem)


@pytest.mark.parametrize(("target", "shape"), [("sm_90a", "256x256"), ("sm_100a", "256x64")])
def test_a_refused_tcgen05_plan_names_the_familys_needs(target: str, shape: str) -> None:
    message = refusal("emit", "--format", "mxfp8", "--shape", shape, "--target", target, "--plan", "tcgen05")
    assert re.search("needs sm_100a.*N a multiple of 256", message)
