"""Kernels are compiled once, for the right source, types and processor."""

import importlib
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

HELPERS = """
from shardsage.store.native import inline
SCALE = {scale}

@inline
def shifted(value):
    return value + {shift}
"""
KERNELS = """
from shardsage.store.native import kernel, widen
from compiled import helpers
from compiled.helpers import shifted

@kernel
def first(values):
    return shifted(widen(values[0])) * helpers.SCALE
"""
ONE = {"fp32": np.float32([1]), "half": np.float16([1]).view(np.uint16)}


@pytest.fixture
def fresh_kernel(tmp_path, monkeypatch):
    """Imports the kernel as a new process would."""
    (package := tmp_path / "compiled").mkdir()
    (package / "kernels.py").write_text(KERNELS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(scale=1, shift=0):
        (package / "helpers.py").write_text(HELPERS.format(scale=scale, shift=shift))
        importlib.invalidate_caches()
        for name in ("compiled", "compiled.helpers", "compiled.kernels"):
            sys.modules.pop(name, None)
        return importlib.import_module("compiled.kernels").first

    return load


def test_a_changed_helper_or_constant_in_another_file_is_compiled_again(fresh_kernel):
    assert fresh_kernel()(ONE["fp32"]) == 1
    assert fresh_kernel(shift=1)(ONE["fp32"]) == 2
    assert fresh_kernel(scale=3)(ONE["fp32"]) == 3
    unchanged = fresh_kernel()
    assert unchanged(ONE["fp32"]) == 1
    assert unchanged.stats.cache_hits and not unchanged.stats.cache_misses


def test_one_process_may_save_in_the_middle_of_anothers_saving(fresh_kernel, monkeypatch):
    one, other, replace = fresh_kernel(), fresh_kernel(), os.replace

    def overtaken(*arguments):
        monkeypatch.setattr(os, "replace", replace)
        other(ONE["half"])
        replace(*arguments)

    monkeypatch.setattr(os, "replace", overtaken)
    one(ONE["fp32"])
    later = fresh_kernel()
    assert [later(values) for values in ONE.values()] == [1, 1]
    assert other.signatures and sum(later.stats.cache_hits.values()) == 2


def test_a_file_that_was_cut_short_is_compiled_again(fresh_kernel):
    (kernel := fresh_kernel())(ONE["fp32"])
    (file,) = Path(kernel.stats.cache_path).glob("*.nbc")
    file.write_bytes(file.read_bytes()[:500])
    assert fresh_kernel()(ONE["fp32"]) == 1


CONVERTING = """
import numba, numpy as np
from shardsage.store.native import narrow, widen

@numba.njit
def convert(halves, widened, floats, narrowed):
    for i in range(len(halves)):
        widened[i] = widen(halves[i])
    for i in range(len(floats)):
        narrowed[i] = narrow(floats[i], narrowed)

halves = np.arange(1 << 16).astype(np.uint16)
# Every float16, every tie between two, and the float32s on either side of those.
floats = ((np.arange(1 << 20)[:, None] << 12) + [-1, 0, 1]).astype(np.uint32).view(np.float32).ravel()
widened, narrowed = np.empty(len(halves), np.float32), np.empty(len(floats), np.uint16)
convert(halves, widened, floats, narrowed)
np.testing.assert_array_equal(widened, halves.view(np.float16).astype(np.float32))
np.testing.assert_array_equal(narrowed.view(np.float16), floats.astype(np.float16))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="F16C is an extension of x86")
def test_float16_is_exact_on_a_processor_without_f16c():
    env = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    result = subprocess.run([sys.executable, "-c", CONVERTING], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
