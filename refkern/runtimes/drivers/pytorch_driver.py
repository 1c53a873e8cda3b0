"""Call the ops of a serialized `torch.export` graph one by one, and record their results.

Tensors are held in float64, with the range of their declared dtype. An op that does not depend on the model's inputs
runs in its declared dtype, as it does when a converter folds it. So does an op that has no float64 kernel.
"""

from __future__ import annotations

import importlib
import json
import math
import operator
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

# The enums of torch/_export/serde/schema.py.
DTYPE_NAMES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 34: "uint32", 35: "uint64",
}  # fmt: skip
MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
LAYOUTS = {7: torch.strided}

WIDE_DTYPES = {
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], torch.float64),
    torch.complex64: torch.complex128,
}
SCALAR_FUNCTIONS = {
    f"{module_name}.{name}": getattr(module, name)
    for module_name, module, names in [
        (
            "_operator",
            operator,
            "eq ne le ge lt gt neg pos add sub mul truediv floordiv mod pow and_ or_ lshift rshift",
        ),
        ("torch", torch, "sym_not sym_int sym_float sym_ite sym_max sym_min"),
        ("math", math, "trunc floor ceil"),
    ]
    for name in names.split()
} | {"torch._sym_sqrt": math.sqrt}
# An untrusted graph may call only these libraries' tensor ops, and pass only these strings. That excludes the ops that
# take a file name, such as aten.from_file, and TorchScript's built-ins, such as aten.save.
ALLOWED_NAMESPACES = {"aten": "torch", "prims": "torch", "torchvision": "torchvision"}
ALLOWED_STRING_ARGUMENTS = {
    "UPLO", "api_name", "approximate", "assert_msg", "driver", "equation", "indexing", "interpolation", "mode", "norm",
    "ord", "p", "pad_mode", "padding", "padding_side", "reduce", "rounding_mode", "side",
}  # fmt: skip
# Their results depend on the dtype's epsilon, range or bit pattern, unless the given argument is passed.
DTYPE_DEPENDENT_OPS = {"aten.rms_norm": "eps", "aten.nan_to_num": "", "aten.nan_to_num_": "", "aten.nextafter": ""}
BITCAST_OPS = {"torch.ops.aten.view.dtype", "torch.ops.aten.view_copy.dtype"}
SKIPPED_OPS = {"aten._assert_tensor_metadata"}  # It asserts the declared dtype and device.
BLOCK_OPS = {"higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast"}
EVAL_HINT = "If the module is in training mode, call .eval() on it, then export and convert it again."


@dataclass
class Value:
    """A tensor or a symbolic scalar of the graph."""

    data: Any
    record_name: str
    declared_dtype: torch.dtype | None
    is_input_dependent: bool


class NodeError(Exception):
    """Its message completes "the op ..."."""

    node: dict[str, Any] | None = None


class GraphRecorder:
    def __init__(self, is_trusted: bool, max_iterations: int) -> None:
        self.is_trusted, self.remaining_iterations = is_trusted, max_iterations
        self.records: list[dict[str, Any]] = []
        self.node_indices: dict[int, int] = {}
        self.name_counts: Counter[str] = Counter()
        self.scopes: list[dict[str, Value]] = []  # The values that later nodes read, per enclosing graph.
        self.iteration: int | None = None

    def create_value(self, name: str, data: Any, dtype: torch.dtype | None, is_input_dependent: bool) -> Value:
        version = self.name_counts[name]
        self.name_counts[name] += 1
        return Value(data, f"{name}#{version}" if version else name, dtype, is_input_dependent)

    def run_graph(self, graph: dict[str, Any], scope: dict[str, Value], outputs: list[str]) -> list[Value]:
        nodes = graph["nodes"]
        last_uses = {name: index for index, node in enumerate(nodes) for name in list_value_names(node["inputs"])}
        last_uses.update(dict.fromkeys(outputs, len(nodes)))
        self.scopes.append(scope)
        for index, node in enumerate(nodes):
            try:
                arguments = [(entry["name"], decode_argument(entry["arg"], scope)) for entry in node["inputs"]]
                for name in [name for name in scope if last_uses.get(name, -1) <= index]:
                    del scope[name]
                scope.update(self.run_node(node, arguments, graph))
            except NodeError as error:
                error.node = error.node or node
                raise
            except Exception as error:
                failure = NodeError(f"fails in PyTorch: {str(error) or repr(error)}")
                failure.node = node
                raise failure from error
        self.scopes.pop()
        return [scope[name] for name in outputs]

    def run_subgraph(self, argument: Subgraph, operands: list[Any]) -> list[Value]:
        graph = argument.graph
        names = [list_value_names(entry) for entry in graph["inputs"]]
        scope = {name[0]: operand for name, operand in zip(names, operands) if name}
        return self.run_graph(graph, scope, list_value_names(graph["outputs"]))

    def run_node(
        self, node: dict[str, Any], arguments: list[tuple[str, Any]], graph: dict[str, Any]
    ) -> dict[str, Value]:
        op, positional = get_op_name(node), [argument for _, argument in arguments]
        if op in SKIPPED_OPS:
            return {}
        if op in BLOCK_OPS:
            position = next(index for index, argument in enumerate(positional) if isinstance(argument, Subgraph))
            results = self.run_subgraph(positional[position], positional[position + 1 :])
        elif op == "higher_order.cond":
            predicate, if_true, if_false, operands = positional
            results = self.run_subgraph(if_true if unwrap_value(predicate) else if_false, operands)
        elif op == "higher_order.while_loop":
            results = self.run_loop(*positional)
        else:
            return self.run_op(node, arguments, graph)
        return dict(zip(list_value_names(node["outputs"]), results))

    def run_loop(self, condition: Subgraph, body: Subgraph, state: list[Any], invariants: list[Any]) -> list[Value]:
        outer_iteration, self.iteration = self.iteration, 0
        while self.run_subgraph(condition, state + invariants)[0].data:
            self.remaining_iterations -= 1
            if self.remaining_iterations < 0:
                raise NodeError("exceeds the limit on loop iterations.")
            state = self.run_subgraph(body, state + invariants)
            self.iteration += 1
        self.iteration = outer_iteration
        return state

    def run_op(self, node: dict[str, Any], arguments: list[tuple[str, Any]], graph: dict[str, Any]) -> dict[str, Value]:
        function, named = resolve_target(node["target"], self.is_trusted), dict(arguments)
        parameters = function._schema.arguments if isinstance(function, torch._ops.OpOverload) else []
        if not self.is_trusted:
            validate_strings(arguments)
        if named.get("training") and named.get("running_mean") is not None:
            raise NodeError(f"uses batch statistics in place of its running statistics. {EVAL_HINT}")
        operands = [leaf for _, argument in arguments for leaf in tree_leaves(argument) if isinstance(leaf, Value)]
        aliased = [p for p in parameters if p.alias_info and p.name in named]
        written = list_tensors([named[p.name] for p in aliased if p.alias_info.is_write])
        is_input_dependent = any(operand.is_input_dependent for operand in operands)

        op = get_op_name(node)
        depends_on_dtype = op in DTYPE_DEPENDENT_OPS and named.get(DTYPE_DEPENDENT_OPS[op]) is None
        # A view must share its operand's storage, which a cast would copy.
        is_wide = (is_input_dependent or bool(aliased)) and not depends_on_dtype and node["target"] not in BITCAST_OPS
        random_state = torch.get_rng_state()
        try:
            returned = call_op(function, arguments, written, is_wide)
        except RuntimeError:
            if not is_wide:
                raise
            is_wide = False
            returned = call_op(function, arguments, written, is_wide)
        if not torch.equal(random_state, torch.get_rng_state()):
            raise NodeError(f"draws random numbers, so its result cannot be compared. {EVAL_HINT}")

        results = {}
        for name, data in zip_outputs(node["outputs"], returned):
            dtype = get_declared_dtype(graph, name)
            if isinstance(data, torch.Tensor):
                # A cast copies in the declared dtypes, so a later in-place op must not reach its operand.
                is_cast = any(data is operand.data and dtype != operand.declared_dtype for operand in operands)
                data = apply_declared_range(widen_tensor(data.clone() if is_cast else data), dtype)
            results[name] = self.create_value(name, data, dtype, is_input_dependent)
        overwritten = self.find_aliases(written)
        recorded_operands = list_operand_names(arguments, parameters) + [value.record_name for value in overwritten]
        for value in overwritten:  # Later readers get a new version, which this op produces.
            value.record_name = self.create_value(value.record_name, None, None, False).record_name
            value.is_input_dependent = is_input_dependent = is_input_dependent or value.is_input_dependent
        recorded = [*results.values(), *overwritten]
        self.records.append(
            {
                "index": self.node_indices.setdefault(id(node), len(self.node_indices)),
                "op": op,
                "name": get_node_name(node),
                "operands": recorded_operands,
                "attributes": list_attributes(arguments, parameters),
                "results": {value.record_name: copy_to_numpy(value, is_wide) for value in recorded},
                "metadata": node["metadata"],
                "iteration": self.iteration,
            }
        )
        return results

    def find_aliases(self, written: list[Value]) -> list[Value]:
        """The values that are still to be read and share their storage with one of `written`."""
        if not written:
            return []
        addresses = {value.data.untyped_storage().data_ptr() for value in written}
        live = {id(value): value for scope in self.scopes for value in list_tensors(scope)}
        return [value for value in live.values() if value.data.untyped_storage().data_ptr() in addresses]


@dataclass
class Subgraph:
    graph: dict[str, Any]


def get_op_name(node: dict[str, Any]) -> str:
    """aten.add for torch.ops.aten.add.Tensor."""
    return ".".join(node["target"].removeprefix("torch.ops.").split(".")[:2])


def get_node_name(node: dict[str, Any]) -> str:
    return node.get("name") or next(iter(list_value_names(node["outputs"])), "")


def get_declared_dtype(graph: dict[str, Any], name: str) -> torch.dtype | None:
    metadata = graph["tensor_values"].get(name)
    return decode_dtype(metadata["dtype"]) if metadata else None


def decode_dtype(code: int) -> torch.dtype:
    if code not in DTYPE_NAMES:
        raise NodeError(f"uses the serialized scalar type {code!r}, which is not supported.")
    return getattr(torch, DTYPE_NAMES[code])


def resolve_target(target: str, is_trusted: bool) -> Any:
    if target in SCALAR_FUNCTIONS:
        return SCALAR_FUNCTIONS[target]
    parts = target.split(".")
    if len(parts) != 5 or parts[:2] != ["torch", "ops"]:
        raise NodeError("is not a tensor op, and is not supported. ExportedProgram.run_decompositions() may remove it.")
    namespace, name, overload = parts[2:]
    if not is_trusted:
        if namespace not in ALLOWED_NAMESPACES:
            raise NodeError("is a custom op, which a file may not call. Pass the ExportedProgram to refkern.diff.")
        importlib.import_module(ALLOWED_NAMESPACES[namespace])
        if not torch._C._dispatch_has_kernel(f"{namespace}::{name}.{overload}".removesuffix(".default")):
            raise NodeError(f"is not a tensor op of PyTorch {torch.__version__}.")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


def validate_strings(arguments: list[tuple[str, Any]]) -> None:
    for name, argument in arguments:
        if name not in ALLOWED_STRING_ARGUMENTS and any(isinstance(leaf, str) for leaf in tree_leaves(argument)):
            raise NodeError(f"takes the string argument {name!r}, which could name a file, so it is not run.")


def list_value_names(entry: Any) -> list[str]:
    """The names of the tensors and symbolic scalars in serialized arguments, in order."""
    if isinstance(entry, list):
        return [name for item in entry for name in list_value_names(item)]
    if not isinstance(entry, dict) or "as_graph" in entry:
        return []
    if "arg" in entry:
        return list_value_names(entry["arg"])
    name = entry.get("name", entry.get("as_name"))
    return list_value_names(list(entry.values())) if name is None else [name]


def decode_argument(entry: Any, scope: dict[str, Value]) -> Any:
    """Decode an `Argument` of the schema: a union, which JSON holds as an object with one key."""
    if isinstance(entry, list):
        return [decode_argument(item, scope) for item in entry]
    if not isinstance(entry, dict):
        return entry
    ((kind, value),) = entry.items()
    decoders = {
        "name": scope.__getitem__,
        "as_name": scope.__getitem__,
        "as_none": lambda _: None,
        "as_float": float,  # Infinity and NaN are stored as strings.
        "as_floats": lambda items: list(map(float, items)),
        "as_complex": lambda parts: complex(float(parts["real"]), float(parts["imag"])),
        "as_scalar_type": decode_dtype,
        "as_memory_format": MEMORY_FORMATS.__getitem__,
        "as_layout": LAYOUTS.__getitem__,
        "as_device": lambda _: torch.device("cpu"),
        "as_graph": lambda argument: Subgraph(argument["graph"]),
    }
    return decoders[kind](value) if kind in decoders else decode_argument(value, scope)


def zip_outputs(outputs: list[dict[str, Any]], returned: Any) -> list[tuple[str, Any]]:
    pairs = zip(outputs, [returned] if len(outputs) == 1 else returned or ())
    return [pair for output, data in pairs for pair in zip(list_value_names(output), tree_leaves(data))]


def unwrap_value(argument: Any) -> Any:
    return argument.data if isinstance(argument, Value) else argument


def list_tensors(arguments: Any) -> list[Value]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Value) and leaf.declared_dtype is not None]


def call_op(function: Any, arguments: list[tuple[str, Any]], written: list[Value], is_wide: bool) -> Any:
    """Call `function` in float64 if `is_wide`, and otherwise in the declared dtypes."""
    narrowed = {} if is_wide else {id(value): value.data.to(value.declared_dtype) for value in list_tensors(arguments)}

    def convert_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.dtype) and is_wide:
            return WIDE_DTYPES.get(leaf, leaf)
        return narrowed.get(id(leaf), unwrap_value(leaf))

    converted = [(name, tree_map(convert_leaf, argument)) for name, argument in arguments]
    torch.set_default_dtype(torch.float64 if is_wide else torch.float32)
    if isinstance(function, torch._ops.OpOverload):
        returned = function(**dict(converted))
    else:
        returned = function(*(argument for _, argument in converted))
    for value in written:
        if id(value) in narrowed:
            value.data.copy_(narrowed[id(value)])
            returned = value.data if returned is narrowed[id(value)] else returned
    return returned


def widen_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(WIDE_DTYPES.get(tensor.dtype, tensor.dtype))


def apply_declared_range(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """Overflow where `dtype` does, as the sum of two attention masks at `finfo.min` must."""
    if dtype not in WIDE_DTYPES or not tensor.is_floating_point():
        return tensor
    narrowed = tensor.to(dtype)
    if not narrowed.isinf().any():
        return tensor
    overflows = narrowed.isinf() & tensor.isfinite()
    return torch.where(overflows, narrowed, tensor) if overflows.any() else tensor


def copy_to_numpy(value: Value, is_wide: bool) -> np.ndarray:
    """The array is float64 only if it has no rounding error of the declared dtype."""
    if value.declared_dtype is None:
        return np.array(value.data)
    dtype = value.data.dtype if is_wide and value.is_input_dependent else value.declared_dtype
    tensor = value.data.to(torch.float32 if dtype == torch.bfloat16 else dtype, copy=True)
    return tensor.contiguous().numpy(force=True)


def list_operand_names(arguments: list[tuple[str, Any]], parameters: list[Any]) -> list[str | None]:
    optional_tensors = {p.name for p in parameters if p.type == torch.OptionalType.ofTensor()}
    return [
        None if leaf is None else leaf.record_name
        for name, argument in arguments
        for leaf in tree_leaves(argument)
        if isinstance(leaf, Value) or (leaf is None and name in optional_tensors)
    ]


def list_attributes(arguments: list[tuple[str, Any]], parameters: list[Any]) -> dict[str, Any]:
    """The arguments that are not tensors, defaults included, as JSON values."""

    def convert_leaf(leaf: Any) -> Any:
        data = unwrap_value(leaf)
        return data if data is None or isinstance(data, (int, float, str)) else str(data)

    named = {p.name: p.default_value for p in parameters if p.has_default_value()} | dict(arguments)
    scalars = {
        name: argument for name, argument in named.items() if argument is not None and not list_tensors(argument)
    }
    return tree_map(convert_leaf, scalars)


def record_graph(
    graph: dict[str, Any],
    values: dict[str, np.ndarray],
    outputs: list[str],
    input_names: list[str],
    max_iterations: int,
    is_trusted: bool = False,
) -> dict[str, Any]:
    """`values` holds the parameters and the inputs, which `input_names` lists."""
    recorder, scope = GraphRecorder(is_trusted, max_iterations), {}
    for name, array in values.items():
        dtype = get_declared_dtype(graph, name)
        data = array.item() if dtype is None else widen_tensor(torch.from_numpy(np.array(array)))
        scope[name] = recorder.create_value(name, data, dtype, name in input_names)
    default_dtype = torch.get_default_dtype()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            results = recorder.run_graph(graph, scope, outputs)
    except NodeError as error:
        assert error.node
        description = {"op": get_op_name(error.node), "name": get_node_name(error.node), "reason": str(error)}
        return {"failure": description | {"metadata": error.node["metadata"]}}
    finally:
        torch.set_default_dtype(default_dtype)
    return {"failure": None, "nodes": recorder.records, "outputs": [value.record_name for value in results]}


def version() -> str:
    return str(torch.__version__)


def run(model: str, inputs: dict[str, np.ndarray], outputs: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """The driver's only output is the recording of every node."""
    with open(model) as file:
        graph = json.load(file)
    recording = record_graph(graph, inputs, options["graph_outputs"], options["input_names"], options["max_iterations"])
    return {"recording": recording}
