"""The installed tree, as an outside project meets it after it has been moved."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

BUILD = Path(os.environ["QUANTJIT_BIN"]).parents[1]
SOURCE = Path(__file__).parents[2]


def run(*command: str | Path, **variables: str) -> str:
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_example(program: Path, **variables: str) -> None:
    pattern = r"\S+: y\[0\] = (\S+), and (?:the first weight|without experts it) is (\S+)\n"
    found = re.fullmatch(pattern, run(program, **variables))
    assert found
    assert float(found[2]) != 0
    assert float(found[1]) == pytest.approx(float(found[2]), rel=0.01)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory: pytest.TempPathFactory) -> Path:
    scratch = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", scratch / "first")
    return (scratch / "first").rename(scratch / "moved")


@pytest.fixture(scope="module")
def library(prefix: Path) -> Path:
    return next(prefix.rglob("libquantjit.so"))


def test_examples_build_with_cmake(prefix: Path, tmp_path: Path) -> None:
    run("cmake", "-G", "Ninja", "-S", SOURCE / "examples", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    check_example(tmp_path / "matmul_c")
    check_example(tmp_path / "matmul_cpp")
    check_example(tmp_path / "feed_forward")


@pytest.mark.parametrize(("compiler", "standard", "name"), [("cc", "c99", "matmul.c"), ("c++", "c++20", "matmul.cpp")])
def test_examples_build_with_pkg_config(library: Path, tmp_path: Path, compiler: str, standard: str, name: str) -> None:
    flags = run("pkg-config", "--cflags", "--libs", "quantjit", PKG_CONFIG_PATH=str(library.parent / "pkgconfig"))
    strict = [f"-std={standard}", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    run(compiler, *strict, SOURCE / "examples" / name, "-o", tmp_path / "example", *shlex.split(flags))
    check_example(tmp_path / "example", LD_LIBRARY_PATH=str(library.parent))


def test_the_command_uses_the_library_beside_it(prefix: Path) -> None:
    assert str(prefix) in run("ldd", prefix / "bin/quantjit")
    assert "Q4_K" in run(prefix / "bin/quantjit", "info")


def test_exactly_the_declared_functions_are_exported(prefix: Path, library: Path) -> None:
    headers = "".join(header.read_text() for header in (prefix / "include/quantjit").glob("*.h"))
    declared = set(re.findall(r"QJ_API [^(]*\b(qj_\w+)\(", headers))
    assert "qj_matmul" in declared
    assert set(run("nm", "--dynamic", "--defined-only", "--just-symbols", library).split()) == declared


def test_only_the_c_and_cpp_runtimes_are_needed(library: Path) -> None:
    needed = set(re.findall(r"\(NEEDED\).*\[(?:lib)?([\w+]+)", run("readelf", "--dynamic", library)))
    assert "c" in needed
    assert needed <= {"c", "m", "dl", "rt", "pthread", "ld", "gcc_s", "stdc++"}


LIFETIMES = """
import _ctypes, ctypes as c, os, sys, threading

class Problem(c.Structure):
    _fields_ = [("size", c.c_size_t), ("operation", c.c_int), ("format", c.c_int), ("k", c.c_int64), ("n", c.c_int64),
                ("layout", c.c_int), ("input", c.c_int), ("output", c.c_int), ("plan", c.c_char_p),
                ("gating_experts_and_scales", c.c_int * 10), ("siblings", c.c_void_p)]

def prepare(k):
    library, device, kernel = c.c_void_p(), c.c_void_p(), c.c_void_p()
    assert qj.qj_library_create(None, c.byref(library)) == 0
    assert qj.qj_device_open(library, b"cpu", c.byref(device)) == 0
    assert qj.qj_prepare(device, c.byref(Problem(c.sizeof(Problem), 0, 8, k, 8)), c.c_size_t(1), c.byref(kernel)) == 0

def fail_then_linger():
    assert qj.qj_matmul(None, None, None) == 1
    failed.set()
    closed.wait()

qj = c.CDLL(sys.argv[1])
prepare(32)
assert "libcuda" not in open("/proc/self/maps").read()
if (child := os.fork()) == 0:
    prepare(64)
    sys.exit()
assert os.waitpid(child, 0)[1] == 0

failed, closed = threading.Event(), threading.Event()
thread = threading.Thread(target=fail_then_linger)
thread.start()
failed.wait()
_ctypes.dlclose(qj._handle)
closed.set()
thread.join()
print("done")
"""


def test_fork_dlclose_and_exit_with_live_handles(library: Path) -> None:
    assert run(sys.executable, "-c", LIFETIMES, library, QUANTJIT_THREADS="3") == "done\n"
