"""Tiny PyTorch architectures as `.pt2` files, exported by `torch.onnx.export` and then converted by ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

from benchmarks.diff.cases import INPUT_FILE, Case
from benchmarks.diff.injection import write_cases
from benchmarks.diff.onnx_conversions import CONVERSIONS
from benchmarks.diff.onnx_editor import OnnxEditor

CALIBRATION_SAMPLE_COUNT = 8


def build_conv_block(input_width: int, width: int, stride: int, activation: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Conv2d(input_width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), activation)


class Classifier(nn.Module):
    input_shape = (1, 3, 16, 16)

    def __init__(self) -> None:
        super().__init__()
        self.stem = build_conv_block(3, 16, 2, nn.ReLU(inplace=True))
        self.depthwise = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Hardswish())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Sigmoid())
        self.project = build_conv_block(16, 16, 1, nn.Identity())
        self.features = nn.Sequential(nn.MaxPool2d(3, 2, 1), build_conv_block(16, 24, 1, nn.ReLU6()))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(24, 10), nn.Softmax(1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.depthwise(x := self.stem(x))
        y = self.project(y * self.gate(y))
        y += x
        return self.head(self.features(y))


class Detector(nn.Module):
    input_shape = (1, 3, 16, 16)

    def __init__(self) -> None:
        super().__init__()
        self.fine = build_conv_block(3, 12, 2, nn.SiLU())
        self.coarse = build_conv_block(12, 12, 2, nn.LeakyReLU(0.1))
        self.merge = build_conv_block(24, 12, 1, nn.ReLU())
        self.heads = nn.ModuleList(nn.Conv2d(12, 7, 1) for _ in range(2))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        coarse = self.coarse(fine := self.fine(x))
        merged = self.merge(torch.cat([fine, functional.interpolate(coarse, scale_factor=2, mode="bilinear")], 1))
        predictions = torch.cat([head(level).flatten(2) for head, level in zip(self.heads, (merged, coarse))], 2)
        boxes, logits = predictions.transpose(1, 2).split([4, 3], 2)
        return boxes.exp() * 8 - 4, logits.sigmoid()


class Recurrent(nn.Module):
    input_shape = (2, 5, 16)

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(16, 16), nn.ReLU())
        self.lstm = nn.LSTM(16, 16, num_layers=2, batch_first=True)
        self.head = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embed(x))[0])


class Transformer(nn.Module):
    input_shape = (2, 8, 32)

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 2, 48, activation="gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(32, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = block(x, torch.full((8, 8), -torch.inf).triu(1))
        return self.head(x)


MODEL_CLASSES = {"cnn": Classifier, "detector": Detector, "lstm": Recurrent, "transformer": Transformer}
# Static quantization cannot calibrate the transformer's infinite mask, and int4 takes MatMul only.
CONVERSION_NAMES = {
    "cnn": ("copy", "optimized", "float16", "int8", "int16x8"),
    "detector": ("copy", "optimized", "float16", "int8", "int16x8"),
    "lstm": ("copy", "optimized", "float16", "dynamic", "int4"),
    "transformer": ("copy", "optimized", "float16", "dynamic", "int4"),
}


def build_cases(directory: Path, architecture: str, seed: int) -> list[Case]:
    torch.manual_seed(seed)
    model = MODEL_CLASSES[architecture]().eval()
    for tensor in model.state_dict().values():  # The initial zeros and ones would hide faults.
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor += torch.empty_like(tensor).uniform_(-0.3, 0.3)
    samples = torch.randn(CALIBRATION_SAMPLE_COUNT, *model.input_shape)
    np.save(directory / INPUT_FILE, x := samples[0].numpy())
    outputs = model(samples[0])
    expected = [output.detach().numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]
    source, exported, converted = (directory / name for name in ("source.pt2", "exported.onnx", "converted.onnx"))
    torch.export.save(torch.export.export(model, (samples[0].clone(),)), source)
    torch.onnx.export(model, (samples[0],), exported, external_data=False, verbose=False)
    cases = []
    for conversion in CONVERSION_NAMES[architecture]:
        CONVERSIONS[conversion](exported, converted, list(samples.numpy()))
        name = "torch-export" if conversion == "copy" else f"torch-{conversion}"
        cases += write_cases(directory, source.name, expected, name, OnnxEditor(onnx.load(converted), x))
    converted.unlink()
    return cases
