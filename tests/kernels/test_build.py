"""Building and loading the C++ kernels, with the compilers and the cache folders that users have."""

import os
import platform
import shutil
import subprocess
import sys
import warnings

import pytest
import torch

import ragged_compile
from ragged_compile.kernels import disk_cache
from ragged_compile.kernels.attention.plan import Plan
from ragged_compile.kernels.cpu import build, compiler
from ragged_compile.ops import attention
from tests.support.checks import compiled_copy, run_both
from tests.support.models import Encoder, batches
from tests.support.plans import by_oracle, padding

ANSWER = 'void *openmp[4];\nextern "C" int answer() { return %d; }\n'


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    """A process that has built nothing, with an empty cache."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(build, "identity", build.identity.__wrapped__)
    monkeypatch.setattr(build, "_outcome", None)
    monkeypatch.setattr(build, "_installed", None)


@pytest.fixture
def source(unbuilt, monkeypatch, tmp_path):
    """Two lines stand in for our sources, for speed."""
    (file := tmp_path / "answer.cpp").write_text(ANSWER % 42)
    monkeypatch.setattr(compiler, "SOURCES", [file])
    return file


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_with_no_compiler_the_portable_kernel_serves(unbuilt, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    case = padding([5, 3])
    operands, plan = case.operands(), case.plan()
    torch.testing.assert_close(attention.run(*operands, *plan, 0.2, "auto"), by_oracle(*operands, *plan, 0.2))
    (chosen,) = Plan.of(*plan).choices.values()
    assert chosen.kernel.name == "torch" and "needs g++ or clang++" in chosen.passed_over["cpp"]


@pytest.mark.parametrize("setting", ["env g++", " g++  -pipe ", "ccache g++", "clang++"])
def test_cxx_may_hold_a_launcher_or_flags(source, monkeypatch, setting):
    if not shutil.which(setting.split()[0]):
        pytest.skip("needs that program")
    monkeypatch.setenv("CXX", setting)
    assert build.refusal() is None and build.library().answer() == 42


def test_a_compilers_path_may_hold_a_space(source, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(script(tmp_path / "my tools" / "c++", 'exec g++ "$@"')))
    assert build.library().answer() == 42


def test_another_compiler_builds_anew(source, monkeypatch):
    source.write_text(ANSWER.replace("%d", "ANSWER"))
    for answer in 1, 2:
        monkeypatch.setenv("CXX", f"g++ -DANSWER={answer}")
        assert build._load().library.answer() == answer


def test_on_arm_another_name_for_the_processor_is_tried(source, monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    takes_only_mcpu = (
        f'case "$*" in *-mcpu=native*) for last; do :; done; exec g++ -shared -fPIC {source} -o $last;; esac; exit 1'
    )
    monkeypatch.setenv("CXX", str(script(tmp_path / "old-clang", takes_only_mcpu)))
    assert build.library().answer() == 42


@pytest.mark.parametrize(
    "setting, cause",
    [("g++", "error: #error the first fault"), ("no-such-compiler", "no-such-compiler"), ("g++ '", "quotation")],
)
def test_a_failed_build_warns_once_with_the_first_error(source, monkeypatch, setting, cause):
    source.with_name("faulty.h").write_text("#error the first fault\n#error the second fault\n")
    source.write_text('#include "faulty.h"\n')
    monkeypatch.setenv("CXX", setting)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for model in Encoder(layers=1), Encoder(layers=1):
            run_both(model, compiled := compiled_copy(model), batches())
    (message,) = (str(each.message) for each in caught if each.category is ragged_compile.FallbackWarning)
    assert "no-cpp-kernels" in message and cause in message and "second fault" not in message
    assert ragged_compile.stats(compiled).packed_calls == 3


def test_a_cache_that_cant_be_made_doesnt_cost_the_kernels(source, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(source / "under a file"))
    assert build.refusal() is None and build.library().answer() == 42
    saved = build.built()
    source.write_text(ANSWER % 7)
    assert build._load().library.answer() == 7

    monkeypatch.setenv("CXX", "no-such-compiler")
    build.install(saved)
    assert build._load().library.answer() == 42


def test_a_cache_in_which_nothing_may_run_doesnt_cost_the_kernels(source, monkeypatch):
    def load(path, stock=build.ctypes.CDLL):
        if path.startswith(str(disk_cache.folder())):
            raise OSError("failed to map segment from shared object")
        return stock(path)

    monkeypatch.setattr(build.ctypes, "CDLL", load)
    assert build.refusal() is None and build.library().answer() == 42


def test_the_kernels_link_no_openmp_of_their_own():
    assert build.refusal() is None and b"libgomp" not in build.built() and b"libomp" not in build.built()


@pytest.mark.thorough
def test_a_truncated_or_foreign_library_is_built_again(tmp_path):
    """In a process of its own, since loading one kills it."""
    program = f"""
import pathlib, sys
from ragged_compile.kernels.cpu import build, compiler
source = pathlib.Path(sys.argv[1], "answer.cpp")
compiler.SOURCES[:], build.identity = [source], source.read_bytes
for answer, damage in enumerate([lambda whole: whole[:4096], lambda whole: b"", lambda whole: foreign]):
    source.write_text({ANSWER!r} % answer)
    (cached := build._cached()).write(compiler.compile_library(["g++"]))
    whole = cached.path.read_bytes()
    cached.path.write_bytes(damage(whole))
    assert build._load().library.answer() == answer and cached.read()
    foreign = whole
"""
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "CXX": "g++"}
    subprocess.run([sys.executable, "-c", program, tmp_path], env=environment, check=True)
