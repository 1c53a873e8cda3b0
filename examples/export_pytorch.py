"""Save a PyTorch model as model.pt2, and export it in float16 before and after a fix."""

import torch
from torch import nn


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


class Float32Norm(Norm):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(16, 16), Norm(), nn.Linear(16, 4)
        self.embed.bias.data[3] = 400  # An outlier channel, as trained transformers have.

    def forward(self, x):
        return self.head(self.norm(self.embed(x)))


torch.manual_seed(0)
model, x = Model().eval(), torch.randn(2, 16)
torch.export.save(torch.export.export(model, (x,)), "model.pt2")
torch.onnx.export(model.half(), (x.half(),), "half.onnx", verbose=False)
model.norm = Float32Norm().eval()
torch.onnx.export(model, (x.half(),), "half_fixed.onnx", verbose=False)
