"""Numba's disk cache follows the code that is inlined into a loop."""

import os
import subprocess
import sys

MAIN = """
import numpy as np
from formulas.outer import apply_formula
from refkern_kernels._backend.loops import map_elements

print(map_elements(apply_formula, np.ones(1, np.int64), dtype=np.int64)[0])
"""
OUTER = """
from formulas import inner

def apply_formula(x):
    return inner.scale(x)
"""
INNER = """
def scale(x):
    return x * {factor}
"""


def test_cache_is_invalidated_only_when_an_inlined_function_changes(tmp_path):
    (tmp_path / "main.py").write_text(MAIN)
    (tmp_path / "formulas").mkdir()
    (tmp_path / "formulas/outer.py").write_text(OUTER)
    cache_directory = tmp_path / "cache"
    environment = os.environ | {"REFKERN_COMPILE_AFTER": "0", "NUMBA_CACHE_DIR": str(cache_directory)}

    def run_loop(factor):
        (tmp_path / "formulas/inner.py").write_text(INNER.format(factor=factor))
        output = subprocess.check_output([sys.executable, tmp_path / "main.py"], env=environment)
        return int(output), {path: path.stat().st_mtime_ns for path in cache_directory.rglob("*.nbc")}

    value, cache_files = run_loop(2)
    assert (value, len(cache_files)) == (2, 1)
    assert run_loop(2) == (2, cache_files)
    assert run_loop(30)[0] == 30
