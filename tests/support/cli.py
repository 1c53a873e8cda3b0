"""Run the command line in a process of its own, as a script does."""

import subprocess
import sys

from tests.support import FAILURES

MODEL, INPUT = FAILURES / "missing_input" / "healthy.tflite", FAILURES / "missing_input" / "input.npz"


def run_cli(*arguments, python_options=()):
    command = [sys.executable, *python_options, "-m", "refkern", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)
