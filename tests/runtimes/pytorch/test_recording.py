"""The trace of a PyTorch model holds what eager PyTorch computes in float64."""

import collections
import copy
import inspect

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from refkern.analysis.equivalence.pytorch_source import is_pytorch_source, load_pytorch_source
from refkern.errors import RefkernError
from refkern.inputs.binding import bind_inputs

X = np.random.default_rng(0).standard_normal((3, 4), np.float32)
Pair = collections.namedtuple("Pair", "first second")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, 4, bias=False), nn.GELU(), nn.LayerNorm(4, eps=1e-3))
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, x):
        self.call_count += 1
        return self.mlp(x) * self.call_count


def record(model, inputs=X):
    source = load_pytorch_source(model, inputs)
    return source.record(bind_inputs(source.graph, inputs).values)


def get_outputs(trace):
    return [tensor.value for tensor in trace.outputs.values()]


def find_op(trace, op):
    return next(tensor.producer for tensor in trace.tensors if tensor.producer and tensor.producer.op == op)


def assign_through_view(x):
    y = torch.zeros(3, 4)
    y[:, 1] = x[:, 0]
    return y + 1


def use_blocks(x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return x.float().cos()


def double_until_large(x):
    return torch.while_loop(lambda y: y.abs().sum() < 100, lambda y: (y * 2,), (x,))


FUNCTIONS = {
    "multiple_results": lambda x: Pair(*x.max(1)),
    "list_result": lambda x: {"parts": x.split(3, 1), "none": None},
    "duplicate_output": lambda x: (y := x.exp(), y),
    "optional_indices": lambda x: x[:, torch.tensor([2, 0])],
    "infinite_scalar": lambda x: x.masked_fill(x < 0, -torch.inf).softmax(0),
    "string_argument": lambda x: torch.einsum("ij,kj->ik", x, functional.gelu(x, approximate="tanh")),
    "complex": lambda x: torch.fft.rfft(x) * 1j,
    "data_dependent_shape": lambda x: x[x > 0].sum() * x.argmax().item(),
    "attention": lambda x: functional.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
    "cond": lambda x: torch.cond(x.sum() > 100, torch.sin, torch.cos, (x,)),
    "while_loop": double_until_large,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_outputs_equal_eager_float64(name):
    with torch.compiler.set_stance("force_eager"):
        leaves = torch.utils._pytree.tree_leaves(FUNCTIONS[name](torch.from_numpy(X).double()))
    expected = [leaf.numpy() for leaf in leaves if leaf is not None]
    for actual, reference in zip(get_outputs(record(Function(FUNCTIONS[name]))), expected, strict=True):
        np.testing.assert_allclose(actual, reference, rtol=1e-13, strict=True)


def test_casts_inside_blocks_keep_float64_precision():
    (actual,) = get_outputs(record(Function(use_blocks)))
    np.testing.assert_allclose(actual, np.cos(X.astype(np.float64)), rtol=1e-14, strict=True)


def test_op_record_has_operands_attributes_and_location():
    trace = record(model := Block().eval())
    linear, normalization = find_op(trace, "aten.linear"), find_op(trace, "aten.layer_norm")
    assert [tensor.name for tensor in linear.inputs] == ["x", "mlp.0.weight"]
    np.testing.assert_array_equal(linear.inputs[1].value, model.mlp[0].weight.detach().numpy(), strict=True)
    assert not linear.inputs[1].is_input_dependent
    assert find_op(trace, "aten.gelu").attributes == {"approximate": "none"}
    assert normalization.attributes["eps"] == 1e-3
    line = inspect.getsourcelines(Block.forward)[1] + 2
    assert normalization.location.to_json() == {"module": "mlp.2", "file": __file__, "line": line}


def test_recording_changes_neither_the_module_nor_the_next_run():
    model, x = Block(), X.copy()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    source = load_pytorch_source(model, x)
    first, second = (get_outputs(source.record({"x": x}))[0] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training and torch.get_default_dtype() == torch.float32
    assert torch.equal(torch.get_rng_state(), random_state)
    np.testing.assert_allclose(first, model.double()(torch.from_numpy(X).double()).detach(), rtol=1e-12)


def test_exported_program_is_not_changed():
    program = torch.export.export(Block(), (torch.from_numpy(X),))
    record(program)
    assert program.state_dict["call_count"] == 0
    assert program.module_call_graph and program.example_inputs


def test_in_place_op_leaves_earlier_records_and_the_input_unchanged():
    x = X.astype(np.float64)
    program = torch.export.export(Function(lambda x: x.mul_(2).relu_()), (torch.tensor(x),))
    values = [tensor.value for tensor in record(program, x).tensors]
    np.testing.assert_array_equal(values, [X, 2 * X, np.maximum(2 * X, 0)])
    np.testing.assert_array_equal(x, X)


def test_write_through_a_view_produces_a_new_version_of_its_base():
    trace = record(Function(assign_through_view))
    base = find_op(trace, "aten.add").inputs[0]
    assert base.producer.op == "aten.copy_" and base.is_input_dependent
    np.testing.assert_array_equal(base.value, X[:, :1] * [0, 1, 0, 0])
    np.testing.assert_array_equal(find_op(trace, "aten.zeros").outputs[0].value, 0)


def test_in_place_op_on_a_cast_does_not_reach_its_operand():
    (actual,) = get_outputs(record(Function(lambda x: x.half().zero_() + x)))
    np.testing.assert_array_equal(actual, X)


def test_values_overflow_at_the_range_of_the_declared_dtype():
    (actual,) = get_outputs(record(Function(lambda x: (x - 3e38) - 3e38)))
    assert np.isneginf(actual).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.rms_norm(x * 2**-12, (4,)),
        lambda x: (x / 0).nan_to_num_(),
        lambda x: x.view(torch.int32),
        lambda x: torch.arange(5).float().div(7).cos(),
    ],
    ids=["default_epsilon", "default_maximum", "bitcast", "constant"],
)
def test_dtype_dependent_and_constant_ops_run_in_the_declared_dtype(function):
    (actual,) = get_outputs(record(Function(function)))
    np.testing.assert_array_equal(actual, function(torch.from_numpy(X)).numpy(), strict=True)


def test_bfloat16_weights_are_widened_exactly():
    model = nn.Linear(4, 2, bias=False, dtype=torch.bfloat16)
    x = torch.from_numpy(X).bfloat16().float().numpy()
    (actual,) = get_outputs(record(model, x))
    np.testing.assert_allclose(actual, x @ model.weight.detach().double().numpy().T, rtol=1e-14)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(4)], ids=["dropout", "batch_norm"])
def test_training_mode_is_reported_at_its_op(layer):
    model = nn.Sequential(nn.Identity(), layer)
    with pytest.raises(RefkernError, match=r"from `1`.*training mode, call \.eval\(\)"):
        record(model)
    np.testing.assert_allclose(get_outputs(record(model.eval()))[0], X, rtol=1e-4)


def test_module_takes_inputs_by_name_from_a_file(tmp_path):
    class Subtract(nn.Module):
        def forward(self, left, unused=None, right=None):
            return left - right

    np.savez(path := tmp_path / "input.npz", right=X.astype(np.float64), left=3 * X)
    np.testing.assert_allclose(get_outputs(record(Subtract(), path))[0], 2 * X, rtol=1e-6)


def test_module_without_inputs_is_refused():
    with pytest.raises(RefkernError, match="does not declare its inputs"):
        load_pytorch_source(Block())


def test_pt2_file_with_a_dynamic_dimension_runs_in_a_worker(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), Function(lambda x: x.view(x.shape[0] * 2, 2).sqrt()))
    model[0].weight = nn.Parameter(torch.randn(5, 4)[1:].T)  # An offset and strides into a larger storage.
    program = torch.export.export(model, (torch.from_numpy(X),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.export.save(program, tmp_path / "model.pt2")
    path = (tmp_path / "model.pt2").rename(tmp_path / "model.bin")
    assert is_pytorch_source(path) and is_pytorch_source(program) and not is_pytorch_source(__file__)
    source = load_pytorch_source(path)
    (tensor,) = source.graph.required_inputs
    assert (tensor.dtype, type(tensor.shape[0]), tensor.shape[1]) == (np.float32, str, 4)
    (actual,) = get_outputs(source.record({tensor.name: X[:2]}))
    np.testing.assert_allclose(actual, model.double()(torch.from_numpy(X[:2]).double()).detach(), rtol=1e-12)
