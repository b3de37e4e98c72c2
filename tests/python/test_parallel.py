"""Tensor parallelism between two processes on loopback, with one kernel cache."""

import re
from pathlib import Path

from reference import finish, start


def test_two_ranks(device, tmp_path):
    settings = {"QUANTJIT_CACHE_DIR": str(tmp_path / "cache"), "QUANTJIT_LOG": "info", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [start(Path(__file__).with_name("rank.py"), rank, tmp_path / "meet", device, **settings) for rank in (0, 1)]
    try:
        outputs = [finish(rank) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    compiled = re.findall(r"compiled (\S+)", "".join(outputs))
    assert any("Q8_0" in name for name in compiled)
    assert device != "cpu" or len(set(compiled)) == len(
        compiled
    )  # a GPU's kernels do not have their shape in their name
