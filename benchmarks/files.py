"""Find the models to measure, and the input that lies beside each as NAME.npy or NAME.npz."""

from pathlib import Path


def find_input(path: Path) -> Path:
    stems = path.stem, path.stem.partition("_int")[0]
    return next(file for stem in stems for end in (".npz", ".npy") if (file := path.with_name(stem + end)).exists())


def find_models(arguments: list[str]) -> list[Path]:
    paths = [path for argument in map(Path, arguments) for path in [argument, *sorted(argument.rglob("*"))]]
    return [path for path in paths if path.suffix in (".tflite", ".onnx")]
