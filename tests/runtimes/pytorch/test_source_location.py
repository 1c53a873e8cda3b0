import inspect

import pytest
import torch

from refkern.ir.source_location import SourceLocation, read_onnx_source_location

STACK_TRACE, SCOPES = "pkg.torch.onnx.stack_trace", "pkg.torch.onnx.name_scopes"


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([torch.nn.Sequential(torch.nn.Tanh())])

    def forward(self, x):
        y = self.blocks[0](x)
        return y.cos()


def test_location_of_nodes_from_torch_onnx_export():
    nodes = torch.onnx.export(Model().eval(), (torch.ones(2),), verbose=False).model_proto.graph.node
    actual = {node.op_type: read_onnx_source_location({p.key: p.value for p in node.metadata_props}) for node in nodes}
    line = inspect.getsourcelines(Model.forward)[1]
    assert actual == {
        "Tanh": SourceLocation("blocks.0.0", __file__, line + 1),
        "Cos": SourceLocation(None, __file__, line + 2),
    }


def test_frames_inside_pytorch_are_skipped_on_windows_too():
    stack_trace = (
        'File "C:\\work\\model.py", line 57, in forward\n    x = self.act(x)\n'
        '  File "C:\\venv\\Lib\\site-packages\\torch\\nn\\modules\\activation.py", line 816, in forward\n    return y'
    )
    location = read_onnx_source_location({SCOPES: "['', 'mlp', 'mlp.act', 'gelu']", STACK_TRACE: stack_trace})
    assert str(location) == "`mlp.act`, C:\\work\\model.py:57"


@pytest.mark.parametrize(
    "metadata", [{}, {SCOPES: "['add']"}, {SCOPES: "[" * 10_000}, {STACK_TRACE: 'File "a", line ' + "9" * 5000}]
)
def test_missing_or_malformed_metadata_gives_no_location(metadata):
    assert read_onnx_source_location(metadata) is None
