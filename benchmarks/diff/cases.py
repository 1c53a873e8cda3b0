"""Benchmark cases and their cache: one directory per model, with a manifest that is written last."""

import importlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

# The module that builds each model family. It is imported on a cache miss only, so scoring loads no framework.
BUILDERS = {"random": "random_graphs", "keras": "keras_models", "torch": "torch_models"}
ARCHITECTURES = ("cnn", "detector", "lstm", "transformer")
INPUT_FILE = "input.npy"


@dataclass(frozen=True)
class Fault:
    kind: str
    description: str
    op_indices: list[int]  # The ops of the converted file that a finding may name for this fault.
    preceding_indices: list[int]  # For a dropped op: the ops before it. They count only if the omission is named.


@dataclass(frozen=True)
class Case:
    id: str  # MODEL/CONVERSION/VARIANT, as in random-7/int8/fault0 or keras-cnn-0/tflite-float16/correct.
    source: str  # File names within the model's directory.
    converted: str
    faults: list[Fault]

    @property
    def model_id(self) -> str:
        return self.id.split("/")[0]

    @property
    def conversion(self) -> str:
        return self.id.split("/")[1]


def list_model_ids(family: str, seeds: range) -> list[str]:
    prefixes = [family] if family == "random" else [f"{family}-{name}" for name in ARCHITECTURES]
    return [f"{prefix}-{seed}" for seed in seeds for prefix in prefixes]


def load_cases(cache_directory: Path, model_id: str) -> list[Case]:
    """Return the cases of `model_id`, and build them first if `cache_directory` lacks them."""
    manifest = cache_directory / model_id / "cases.json"
    if not manifest.exists():
        manifest.parent.mkdir(parents=True, exist_ok=True)
        family, *architecture, seed = model_id.split("-")
        builder = importlib.import_module(f"benchmarks.diff.{BUILDERS[family]}")
        cases = builder.build_cases(manifest.parent, *architecture, int(seed))
        manifest.write_text(json.dumps([asdict(case) for case in cases], indent=1))
    entries = json.loads(manifest.read_text())
    return [Case(**entry | {"faults": [Fault(**fault) for fault in entry["faults"]]}) for entry in entries]
