"""Time whole commands, as a shell would: `python -m benchmarks.commands MODEL_OR_DIRECTORY...`.

`run` stands beside a minimal script on the peer of `speed.py`. Each cell is the best of three, with its peak memory.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.files import find_input, find_models

LOAD = "import sys, numpy as np; x = np.load(sys.argv[2]); x = list(x.values()) if hasattr(x, 'files') else [x]\n"
PEERS = {
    ".tflite": """from ai_edge_litert.interpreter import Interpreter, OpResolverType
model = Interpreter(sys.argv[1], experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
model.allocate_tensors()
for end, values in zip(model.get_input_details(), x): model.set_tensor(end["index"], values.astype(end["dtype"]))
model.invoke()""",
    ".onnx": """from onnx.reference import ReferenceEvaluator
model = ReferenceEvaluator(sys.argv[1])
model.run(None, dict(zip(model.input_names, x)))""",
}


def measure_process(*arguments: object, exit_code: int = 0) -> tuple[float, float]:
    """The seconds and the peak megabytes of one Python process with these arguments."""
    command, started = [sys.executable, *map(str, arguments)], time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != exit_code:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def measure_command(*arguments: object) -> str:
    try:
        return "{:.2f} s, {:.0f} MB".format(*min(measure_process(*arguments) for _ in range(3)))
    except subprocess.CalledProcessError:
        return "fails"


def measure_row(path: Path) -> list[str]:
    inputs, runtime = find_input(path), "litert" if path.suffix == ".tflite" else "onnxruntime"
    commands = (
        ["run", path, inputs],
        ["check", path, inputs, "--against", runtime],
        ["diff", path, path, inputs],
        ["lint", path],
        ["show", path],
    )
    return [
        path.name,
        measure_command("-c", LOAD + PEERS[path.suffix], path, inputs),
        *(measure_command("-m", "refkern", *command) for command in commands),
    ]


if __name__ == "__main__":
    print("| Model | Peer script | `run` | `check` | `diff` with itself | `lint` | `show` |\n" + "|---" * 7 + "|")
    for model_path in find_models(sys.argv[1:]):
        print("|", " | ".join(measure_row(model_path)), "|", flush=True)
