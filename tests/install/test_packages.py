"""The Debian package and the wheel, each installed in a scratch folder and put to work there."""

import json
import os
import platform
import re
import shutil
import sys
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import gguf
import numpy as np
import pytest
from outside import BUILD, SOURCE, check_cmake_project, run

FULL = os.environ.get("QUANTJIT_TEST_FULL") == "1"
NVRTC_12 = BUILD / "cuda-12"
WEIGHTS = gguf.quantize(np.random.default_rng(1).standard_normal((48, 256), np.float32), gguf.GGMLQuantizationType.Q8_0)
X = np.random.default_rng(2).standard_normal((5, 256), np.float32)

PYTHON_JOB = """
import json, numpy as np, quantjit, quantjit.numpy as qn
w = qn.Weight.sample("Q4_K", (64, 256))
x = np.ones((2, 256), np.float32)
expected = x @ qn.dequantize(w).T
error = np.sum((qn.linear(x, w) - expected) ** 2) / np.sum(expected**2)
print(json.dumps({"file": quantjit.__file__, "error": float(error), **quantjit.describe()}))
"""


@pytest.fixture(autouse=True)
def _outside(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QUANTJIT_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "QUANTJIT_LIBRARY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def packages(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("packages")
    run(SOURCE / "packaging/make", BUILD, sys.executable, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(packages: Path) -> Path:
    (found,) = packages.glob("*.whl")
    return found


def check_main_job(command: Path) -> None:
    writer = gguf.GGUFWriter("model.gguf", "llama")
    writer.add_tensor("w", WEIGHTS, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    np.save("x.npy", X)

    assert json.loads(run(command, "prewarm", "model.gguf", "--target", "cpu", "--json"))["compiled"] > 0
    run(command, "check", "model.gguf", "--device", "cpu", QUANTJIT_NO_COMPILE="1")
    run(command, "run", "model.gguf", "w", "--input", "x.npy", "--output", "y.npy", "--device", "cpu")
    expected = X @ gguf.dequantize(WEIGHTS, gguf.GGMLQuantizationType.Q8_0).T
    assert np.sum((np.load("y.npy") - expected) ** 2) <= 1.5e-4 * np.sum(expected**2)


def check_notices(text: str) -> None:
    for name in ("quantjit authors", "LLVM", "fmt", "spdlog", "JSON", "xxHash", "CLI11", "Zstandard", "zlib", "ggml"):
        assert name in text


def check_python(venv: Path, nvrtc_below: Path, nvrtc_major: int) -> None:
    """The package and the command both work, and both take the NVRTC among Python's packages ahead of any toolkit."""
    report = json.loads(run(venv / "bin/python", "-c", PYTHON_JOB))
    assert Path(report["file"]).is_relative_to(venv)
    assert report["error"] <= 1.5e-4
    command = venv / "bin/quantjit"
    for facts in (report, json.loads(run(command, "info", "--json"))):
        assert Path(facts["compilers"]["nvrtc"]["path"]).is_relative_to(nvrtc_below)
        assert facts["compilers"]["nvrtc"]["version"].startswith(f"{nvrtc_major}.")
    problem = ["--format", "Q8_0", "--shape", "256x256", "--target", "sm_90a"]
    run("sh", "-c", '"$@" >kernel.cubin', "sh", command, "emit", *problem, "--as", "cubin")
    assert "NVIDIA CUDA" in run("readelf", "--file-header", "kernel.cubin")
    check_main_job(command)


def install(venv: Path, *arguments: str | Path) -> Path:
    """Makes the environment, and gives its site-packages."""
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", *arguments, timeout=3600)
    return next(venv.glob("lib/python*/site-packages"))


def test_debian_package(packages: Path, tmp_path: Path) -> None:
    (deb,) = packages.glob("*.deb")
    depends = {item.split()[0] for item in run("dpkg-deb", "--field", deb, "Depends").split(",")}
    assert depends == {"libc6", "libgcc-s1"}

    # dpkg checks the dependencies against a copy of this machine's list of packages, and writes only below `root`.
    root = tmp_path / "root"
    (root / "var/lib/dpkg").mkdir(parents=True)
    shutil.copy("/var/lib/dpkg/status", root / "var/lib/dpkg")
    ldconfig = tmp_path / "ldconfig"
    ldconfig.write_text('#!/bin/sh\ntouch "$0.ran"\n')
    ldconfig.chmod(0o755)
    dpkg = ["dpkg", f"--root={root}", f"--log={tmp_path}/log", "--force-not-root,script-chrootless"]
    path = f"{tmp_path}:{os.environ['PATH']}:/usr/sbin:/sbin"
    run(*dpkg, "--install", deb, PATH=path)
    assert ldconfig.with_suffix(".ran").exists()

    command = root / "usr/bin/quantjit"
    check_main_job(command)
    check_cmake_project(root / "usr", tmp_path / "project", "matmul_c")
    check_notices((root / "usr/share/doc/quantjit/copyright").read_text())
    for shell, script in {
        "bash": "bash-completion/completions/quantjit",
        "zsh": "zsh/vendor-completions/_quantjit",
        "fish": "fish/vendor_completions.d/quantjit.fish",
    }.items():
        assert (root / "usr/share" / script).read_text() == run(command, "completion", shell)

    run(*dpkg, "--purge", "quantjit", PATH=path)
    assert not (root / "usr").exists()


def test_the_wheel_is_small_and_its_tag_is_true(wheel: Path, tmp_path: Path) -> None:
    assert wheel.stat().st_size < 25e6
    tag = re.fullmatch(rf"quantjit-[\d.]+-py3-none-manylinux_2_(\d+)_{platform.machine()}\.whl", wheel.name)
    assert tag
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    check_notices("".join(file.read_text() for file in tmp_path.glob("*.dist-info/licenses/*")))
    for binary in (tmp_path / "quantjit/lib/libquantjit.so.0", tmp_path / "quantjit/bin/quantjit"):
        versions = run("readelf", "--version-info", binary)
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", versions))) <= int(tag[1])
        assert "GLIBCXX" not in versions
        # On another machine, anybody might own that path.
        assert os.fsencode(BUILD / "cuda-") not in binary.read_bytes()


def test_wheel(wheel: Path, tmp_path: Path) -> None:
    packages = install(tmp_path / "venv", "--no-index", "--no-deps", wheel)
    # These are borrowed, to save downloading. NVRTC lies in another folder of sys.path, as a system-wide torch's does.
    for name in ("numpy", "gguf", "pyyaml"):
        for top in {file.parts[0] for file in distribution(name).files or []} - {".."}:
            (packages / top).symlink_to(str(distribution(name).locate_file(top)))
    (packages / "nvrtc.pth").write_text(f"{NVRTC_12}\n")
    check_python(tmp_path / "venv", NVRTC_12, 12)
    check_cmake_project(packages / "quantjit", tmp_path / "project", "matmul_c")


def test_a_source_build_names_the_libraries_that_are_missing(tmp_path: Path) -> None:
    (tmp_path / "usr/include").mkdir(parents=True)
    (tmp_path / "usr/include/zlib.h").touch()
    only_there = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
    message = run("cmake", "-G", "Ninja", "-S", SOURCE, "-B", "build", "-DSKBUILD=2", *only_there, status=1)
    named = re.search(r"apt-get install (.*)", message)
    assert named
    assert {"llvm-19-dev", "libfmt-dev"} <= set(named[1].split())
    assert "zlib" not in named[1]


@pytest.mark.skipif(not FULL, reason="installing the extras from PyPI needs --full")
@pytest.mark.parametrize("major", [12, 13])
def test_extras(wheel: Path, tmp_path: Path, major: int) -> None:
    check_python(tmp_path / "venv", install(tmp_path / "venv", f"{wheel}[cu{major}]"), major)


@pytest.mark.skipif(not FULL, reason="building from a git URL needs --full")
def test_git_url(tmp_path: Path) -> None:
    url = SOURCE.as_uri().replace("file://", "git+file://localhost")  # older pips demand a host
    check_python(tmp_path / "venv", install(tmp_path / "venv", f"quantjit[cu13] @ {url}"), 13)
