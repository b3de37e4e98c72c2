"""`bench --host-experts`, on an emulated card."""

import csv
import io

import pytest
from command import INT8_LIMIT, quantjit, refusal

BENCH = ("bench", "--host-experts", "--format", "Q8_0", "--csv", "--shape")


@pytest.mark.usefixtures("emulation")
@pytest.mark.parametrize("calls", [(), ("--two-calls",)])
def test_bench_gives_the_share_and_its_error_for_both_kinds_of_memory(
    calls: tuple[str, ...], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("QJ_EMULATED_GPUS", "9.0:2")
    result = quantjit(*BENCH, "64x64x2x2", "--tokens", 1, "--cpu-share", 0.5, *calls, plan="decode tokens=1")
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [(row["memory"], row["cpu_share"]) for row in rows] == [("pinned", "0.500"), ("mapped", "0.500")]
    assert rows[0]["nmse"] == rows[1]["nmse"]
    assert 0 < float(rows[0]["nmse"]) < 3 * INT8_LIMIT  # of gate, up and down
    assert "shapes with experts" in refusal(*BENCH, "64x64")


def test_bench_refuses_the_cpu() -> None:
    assert "needs a GPU" in refusal(*BENCH, "64x64x2x2", "--device", "cpu")
