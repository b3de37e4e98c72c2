"""The installed tree, as an outside project meets it after it has been moved."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from outside import BUILD, SOURCE, check_cmake_project, check_example, run


@pytest.fixture(scope="module")
def prefix(tmp_path_factory: pytest.TempPathFactory) -> Path:
    scratch = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", scratch / "first")
    return (scratch / "first").rename(scratch / "moved")


@pytest.fixture(scope="module")
def library(prefix: Path) -> Path:
    return next(prefix.rglob("libquantjit.so"))


def test_examples_build_with_cmake(prefix: Path, tmp_path: Path) -> None:
    check_cmake_project(prefix, tmp_path, "matmul_c", "matmul_cpp", "feed_forward")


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


def test_only_the_c_runtime_is_needed(library: Path) -> None:
    needed = set(re.findall(r"\(NEEDED\).*\[(?:lib)?([\w+]+)", run("readelf", "--dynamic", library)))
    assert "c" in needed
    assert needed <= {"c", "m", "dl", "rt", "pthread", "ld", "gcc_s"}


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
