"""The limit on the command line's memory, which covers every allocation that has no guard of its own."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from refkern import limits
from refkern.formats.onnx.builder import build_op_model
from tests.support.cli import MODEL

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings in RLIMIT_DATA")
MEMORY_BYTES = 256 << 20
# The command line on a machine with one CPU, MEMORY_BYTES of memory and no swap. It prints its limit last.
SCRIPT = f"""
import atexit, os, resource
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from refkern import cli, limits
limits._MEMORY_BYTES, limits._read_swap_size = {MEMORY_BYTES}, lambda: 0
limits.DEFAULTS["REFKERN_MAX_BYTES"] = {MEMORY_BYTES // 2}
atexit.register(lambda: print(resource.getrlimit(resource.RLIMIT_DATA)[0]))
cli.main()
"""


def run_on_small_machine(*arguments, **environment):
    command = [sys.executable, "-c", SCRIPT, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    return result, int(result.stdout.split()[-1])


def test_allocation_beyond_memory_is_refused_with_the_node(tmp_path):
    proto, feed = build_op_model("Range", [np.int64(0), np.int64(2**27), np.int64(1)])  # Within the size limit.
    onnx.save(proto, tmp_path / "model.onnx")
    np.savez(tmp_path / "input.npz", **feed)
    result, _ = run_on_small_machine("run", tmp_path / "model.onnx", tmp_path / "input.npz")
    assert result.returncode == 2
    assert "op 0 Range" in result.stderr and "more memory than is available" in result.stderr


def test_mapped_weights_do_not_count(tmp_path):
    proto, _ = build_op_model("Gather", [np.zeros(1, np.float32), np.int64([0])])
    weights = proto.graph.initializer.add(name=proto.graph.input[0].name, dims=[2**28], data_type=1, data_location=1)
    weights.external_data.add(key="location", value="weights")
    del proto.graph.input[0]
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(2**30)
    result, limit = run_on_small_machine("run", tmp_path / "model.onnx")
    assert result.returncode == 0, result.stderr
    assert 0 < limit < 2**30


def test_max_bytes_raises_the_limit_but_does_not_lower_it():
    assert run_on_small_machine("show", MODEL, REFKERN_MAX_BYTES=str(2**40))[1] > 2**41
    assert run_on_small_machine("show", MODEL, REFKERN_MAX_BYTES="1000000")[1] > MEMORY_BYTES


def test_command_that_starts_a_runtime_sets_no_limit():
    import resource

    assert run_on_small_machine("check", "--help")[1] == resource.getrlimit(resource.RLIMIT_DATA)[0]


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"memory.max": "1000\n"}, 1000),
        ("0::/a/b\n", {"a/b/memory.max": "max\n", "a/memory.max": "2000\n"}, 2000),
        ("5:cpu:/a\n4:memory:/docker/a\n0::/\n", {"memory/memory.limit_in_bytes": "3000\n"}, 3000),
        ("4:memory:/\n", {"memory/memory.limit_in_bytes": "9223372036854771712\n"}, None),
    ],
    ids=["container", "parent group", "version 1", "unlimited"],
)
def test_memory_size_is_the_lowest_cgroup_limit(groups, files, expected, tmp_path):
    machine_bytes = limits.read_memory_size(tmp_path)
    for name, text in ({f"sys/fs/cgroup/{k}": v for k, v in files.items()} | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.read_memory_size(tmp_path) == (expected or machine_bytes)
