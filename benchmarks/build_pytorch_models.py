"""Export pretrained PyTorch models as NAME.pt2 and NAME.onnx, with NAME.npz as input, for `refkern diff`.

    python benchmarks/build_pytorch_models.py OUTPUT_DIRECTORY [NAME...]

Needs torch, onnxscript, timm and transformers. The weights come from Hugging Face.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
import transformers

Inputs = dict[str, torch.Tensor]


def generate_image() -> torch.Tensor:
    """Smooth noise, which unlike white noise has the spatial correlation of a photograph."""
    coarse = torch.randn(1, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(coarse, size=224, mode="bicubic")


def load_resnet18() -> tuple[torch.nn.Module, Inputs]:
    return timm.create_model("resnet18.a1_in1k", pretrained=True), {"x": generate_image()}


def load_vit() -> tuple[torch.nn.Module, Inputs]:
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model, {"pixel_values": generate_image()}


def load_minilm() -> tuple[torch.nn.Module, Inputs]:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["The converted model agrees with its source.", "Which op is wrong?"]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(name), dict(tokens)


LOADERS = {"resnet18": load_resnet18, "minilm": load_minilm, "vit": load_vit}


def export_model(name: str, output_directory: Path) -> None:
    model, inputs = LOADERS[name]()
    program = torch.export.export(model.eval(), (), inputs)
    torch.export.save(program, output_directory / f"{name}.pt2")
    torch.onnx.export(program, f=output_directory / f"{name}.onnx", external_data=False, verbose=False)
    np.savez(output_directory / f"{name}.npz", **{key: tensor.numpy() for key, tensor in inputs.items()})


if __name__ == "__main__":
    (output_directory := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or LOADERS:
        export_model(name, output_directory)
