"""`make test-builds`: other compilers and processors. It needs clang, g++-aarch64-linux-gnu and qemu-user."""

import subprocess
import sys
import sysconfig

import pytest
import torch

from tests.checks import assert_close
from tests.emulator import configuration, environment


def run(*command, cwd):
    here = environment() | {"PYTHONPATH": "", "CCACHE_BASEDIR": str(cwd)}
    return subprocess.check_output(command, cwd=cwd, env=here, text=True)


def build(checkout, folder, target, *options):
    run(
        *configuration(".", folder), "-DCMAKE_BUILD_TYPE=Release", "-DPURIFY_CUDA=OFF", *options, cwd=checkout
    )
    run("cmake", "--build", folder, "--target", target, cwd=checkout)


@pytest.mark.parametrize("option", ["-DPURIFY_OPENMP=OFF", "-DCMAKE_CXX_COMPILER=clang++"])
def test_the_op_suite_passes(clone, option):
    checkout = clone()
    build(checkout, "build/dev", "_C", option, f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={checkout}/purify_ext")
    (library,) = checkout.glob("purify_ext/_C*.so")
    assert "omp" not in run("ldd", library, cwd=checkout) or "clang" in option
    suite = "tests/ops", "tests/sanitizers/test_threads.py", "--ignore=tests/ops/test_torch_library.py"
    run(sys.executable, "-m", "pytest", "-q", *suite, "-k", "not reference", cwd=checkout)


def test_arm_gives_the_results_of_this_processor(clone):
    checkout = clone()

    def results(folder, compiler, emulator, *options):
        build(checkout, folder, "purify_cpu", f"-DCMAKE_CXX_COMPILER={compiler}", *options)
        sources = "tests/packaging/every_op.cpp", f"{folder}/libpurify_cpu.a"
        flags = "-std=c++20", "-Icsrc", "-fopenmp", "-static"
        run(compiler, *flags, *sources, "-o", f"{folder}/every_op", cwd=checkout)
        return torch.tensor(list(map(float, run(*emulator, f"{folder}/every_op", cwd=checkout).split())))

    cross = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"
    headers = (
        f"-DPython_INCLUDE_DIR={sysconfig.get_path('include')}"  # Not searched for when cross-compiling.
    )
    arm = results("build/arm", "aarch64-linux-gnu-g++", ["qemu-aarch64"], *cross, headers)
    assert arm.isfinite().sum() > len(arm) / 2
    assert not arm.isnan().any()
    assert_close(arm, results("build/dev", "c++", []), 1e-5)
