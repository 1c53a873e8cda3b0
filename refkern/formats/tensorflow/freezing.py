"""Freeze a graph: keep what its outputs need, and turn its variables into constants. Nothing is computed.

The result is the model as it was saved. An update is left out only if no output of any signature depends on its
variable, in this run or a later one. The moving averages of a batch norm in training mode are an example.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from refkern.formats.tensorflow.inlining import InlinedGraph
from refkern.formats.tensorflow.messages import GraphDef, Message
from refkern.formats.tensorflow.references import (
    CALL_OPS,
    LOOP_OPS,
    find_ancestors,
    get_function_attributes,
    get_node_name,
    get_tensor_name,
)
from refkern.formats.tensorflow.tensors import RESOURCE, encode_dtype
from refkern.formats.tensorflow.updates import (
    REFERENCE_VARIABLES,
    UNSUPPORTED_ATTRIBUTE,
    UPDATE_ATTRIBUTE,
    rewrite_updates,
)
from refkern_kernels._arrays import Array

Signature = tuple[Mapping[str, str], Mapping[str, str]]  # The input and output tensor names, by signature name.

# For each op on a variable's handle: the equivalent op on its value, and that op's type attribute.
_VALUE_OPS = {
    "ReadVariableOp": ("Identity", "T"),
    "ResourceGather": ("Gather", "Tparams"),
    "ResourceGatherNd": ("GatherNd", "Tparams"),
    "VariableShape": ("Shape", "T"),
    **{prefix + op: (op, "T") for op in ("Identity", "Switch", "Enter") for prefix in ("", "Ref")},
}


@dataclass
class FrozenSignature:
    proto: Message
    values: dict[str, Array]  # The contents of the Const nodes that were variables, by node name.
    inputs: dict[str, str]  # Tensor names by signature name.
    outputs: dict[str, str]
    state_inputs: dict[str, str]  # For each variable that a signature updates, the tensor that holds it at the start.
    state_outputs: dict[str, str]  # For each variable that this signature updates, the tensor that holds it at the end.


def freeze(
    graph: InlinedGraph, signatures: Mapping[str, Signature], get_saved_value: Callable[[str], Array | None]
) -> dict[str, FrozenSignature]:
    """`get_saved_value` returns a node's checkpointed value, or None if the node is no variable."""
    invocations = {name: _Invocation(graph, *signature) for name, signature in signatures.items()}
    # A variable is live if an output depends on it, or an update of another live variable does.
    live: set[str] = set()
    while True:
        needed = {name: invocation.find_needed_nodes(live) for name, invocation in invocations.items()}
        read = {x for name, invocation in invocations.items() for x in invocation.variables if x in needed[name]}
        if read <= live:
            break
        live |= read
    state = {x for invocation in invocations.values() for x in invocation.updates.final_values if x in live}
    return {name: invocation.freeze(needed[name], state, get_saved_value) for name, invocation in invocations.items()}


def find_updating_nodes(graph: InlinedGraph, targets: Sequence[str]) -> dict[str, str]:
    """For each variable that running the `targets` updates, the name of a node that does."""
    updates = _Invocation(graph, {}, {name: name for name in targets}).updates
    supported = {variable: get_node_name(tensor) for variable, tensor in updates.final_values.items()}
    return supported | {variable: names[0] for variable, names in updates.unsupported.items()}


class _Invocation:
    """The nodes that TensorFlow executes for one signature, with the variable updates rewritten as pure ops."""

    def __init__(self, graph: InlinedGraph, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
        self.inputs = {key: get_tensor_name(name, {}) for key, name in inputs.items()}
        self.outputs = {key: graph.resolve(get_tensor_name(name, {})) for key, name in outputs.items()}
        # An output of a call also waits for the call's side effects.
        executed = find_ancestors(graph.nodes, [*inputs.values(), *outputs.values(), *self.outputs.values()])
        nodes = [node for name, node in graph.nodes.items() if name in executed]
        self.proto = GraphDef(node=nodes, library=graph.proto.library, versions=graph.proto.versions)
        self.variables = [node.name for node in nodes if _is_variable(node)]
        self.updates = rewrite_updates(self.proto, self.variables)
        self.nodes = {node.name: node for node in self.proto.node}

    def find_needed_nodes(self, live: Collection[str]) -> set[str]:
        roots = [*self.inputs.values(), *self.outputs.values()]
        roots += [tensor for variable, tensor in self.updates.final_values.items() if variable in live]
        roots += [name for variable, names in self.updates.unsupported.items() if variable in live for name in names]
        needed = find_ancestors(self.nodes, roots, control=False)
        if any(self.nodes[name].op.endswith("Switch") for name in needed):  # Then control inputs decide what runs.
            updates = {name for name, node in self.nodes.items() if _is_update(node)} - needed
            needed = find_ancestors({name: x for name, x in self.nodes.items() if name not in updates}, roots)
        return needed

    def freeze(
        self, needed: set[str], state: set[str], get_saved_value: Callable[[str], Array | None]
    ) -> FrozenSignature:
        nodes = [node for name, node in self.nodes.items() if name in needed]
        proto = GraphDef(node=nodes, library=self.proto.library, versions=self.proto.versions)
        values, value_types = {}, {}
        for node in proto.node:
            node.input[:] = [name for name in node.input if name[0] != "^" or name[1:] in needed]
            if (value := get_saved_value(node.name)) is not None:
                value.flags.writeable = False
                node.op, values[node.name] = "Const", value
                value_types[f"{node.name}:0"] = encode_dtype(value.dtype)
            elif _is_variable(node) and UNSUPPORTED_ATTRIBUTE not in node.attr:
                node.attr[UNSUPPORTED_ATTRIBUTE].s = b"the model's checkpoint does not restore this variable"
        _replace_handles(
            proto.node, value_types, {function.signature.name: function for function in proto.library.function}
        )
        state_inputs = {variable: f"{variable}:0" for variable in values if variable in state}
        state_outputs = {variable: name for variable, name in self.updates.final_values.items() if variable in state}
        _bypass_reads(proto, values, set(map(get_node_name, [*self.outputs.values(), *state_outputs.values()])))
        outputs = {
            key: name if name in state_outputs.values() else _rename_output(proto, key, name)
            for key, name in self.outputs.items()
        }
        return FrozenSignature(proto, values, self.inputs, outputs, state_inputs, state_outputs)


def _is_variable(node: Message) -> bool:
    """A traced function receives each variable through a placeholder."""
    is_captured = node.op == "Placeholder" and node.attr["dtype"].type == RESOURCE
    return is_captured or node.op in ("VarHandleOp", *REFERENCE_VARIABLES)


def _is_update(node: Message) -> bool:
    return UPDATE_ATTRIBUTE in node.attr or UNSUPPORTED_ATTRIBUTE in node.attr


def _replace_handles(nodes: Sequence[Message], value_types: dict[str, int], library: Mapping[str, Message]) -> None:
    """Replace handles by values. `value_types` has the type of each former handle, and is extended in place."""
    by_name, previous_count = {node.name: node for node in nodes}, -1
    value_types |= {
        f"{node.name}:0": node.attr[UPDATE_ATTRIBUTE].type for node in nodes if UPDATE_ATTRIBUTE in node.attr
    }
    while previous_count < len(value_types):
        previous_count = len(value_types)
        for node in nodes:
            types = [value_types.get(get_tensor_name(name, by_name), 0) for name in node.input if name[0] != "^"]
            if any(types) and UNSUPPORTED_ATTRIBUTE not in node.attr:
                results = (
                    _retype_caller(node, types, library) if get_function_attributes(node) else _retype(node, types[0])
                )
                value_types |= {
                    f"{node.name}:{index}": data_type for index, data_type in enumerate(results) if data_type
                }


def _clear_hints(node: Message) -> None:
    node.ClearField("full_type")
    for key in [key for key in node.attr if key.startswith("_") or key == "output_shapes"]:
        if key != UPDATE_ATTRIBUTE:
            del node.attr[key]


def _retype(node: Message, data_type: int) -> list[int]:
    """Returns the types of the outputs that were handles too."""
    if not data_type or node.op not in _VALUE_OPS or ("batch_dims" in node.attr and node.attr["batch_dims"].i):
        return []
    passes_handle = node.op in ("Identity", "Switch", "Enter") or node.op.startswith("Ref")
    node.op, attribute = _VALUE_OPS[node.op]
    node.attr[attribute].type = data_type
    _clear_hints(node)
    for key in "dtype", "batch_dims":
        node.attr.pop(key, None)
    return [data_type] * (1 + (node.op == "Switch")) if passes_handle else []


def _retype_caller(node: Message, types: list[int], library: Mapping[str, Message]) -> list[int]:
    is_loop = node.op in LOOP_OPS
    arguments = types if is_loop or node.op in CALL_OPS else types[1:]  # A branch is not given its condition.
    results = []
    for name in (func.name for func in get_function_attributes(node) if func.name in library):
        others = {key: function for key, function in library.items() if key != name}  # It may call itself.
        results = _retype_function(library[name], arguments, others)
    results = arguments if is_loop else results
    for attribute, new_types in [("T", arguments)] if is_loop else [("Tin", arguments), ("Tout", results)]:
        declared = node.attr[attribute].list.type
        declared[:] = [new or old for new, old in zip(new_types, declared, strict=True)]
    _clear_hints(node)
    return results


def _retype_function(function: Message, types: list[int], library: Mapping[str, Message]) -> list[int]:
    signature, by_name = function.signature, {node.name: node for node in function.node_def}
    value_types = {
        f"{argument.name}:0": data_type for argument, data_type in zip(signature.input_arg, types) if data_type
    }
    _replace_handles(function.node_def, value_types, library)
    for node in function.node_def:  # A function names an output by its op's argument, which has changed with the op.
        node.input[:] = [_update_reference(name, by_name) for name in node.input]
    function.ret.update({key: _update_reference(name, by_name) for key, name in function.ret.items()})
    results = [
        value_types.get(get_tensor_name(function.ret[argument.name], by_name), 0) for argument in signature.output_arg
    ]
    for argument, data_type in [*zip(signature.input_arg, types), *zip(signature.output_arg, results)]:
        if data_type:
            argument.CopyFrom(type(argument)(name=argument.name, type=data_type))
    function.attr.pop("_input_shapes", None)
    function.ClearField("arg_attr")
    function.ClearField("resource_arg_unique_id")
    return results


def _update_reference(reference: str, nodes: Mapping[str, Message]) -> str:
    source = get_node_name(reference)
    return f"{source}:output:0" if reference == f"{source}:value:0" and nodes[source].op == "Identity" else reference


def _bypass_reads(proto: Message, values: Mapping[str, Array], outputs: set[str]) -> None:
    """Remove the Identity nodes between each weight and its consumers."""
    protected = outputs | {name[1:] for node in proto.node for name in node.input if name[0] == "^"}
    replacements: dict[str, str] = {}
    for node in proto.node:
        if node.op == "Identity" and len(node.input) == 1 and node.name not in protected:
            source = replacements.get(node.input[0], node.input[0])
            if get_node_name(source) in values:
                replacements[f"{node.name}:0"] = source
    for index in reversed(range(len(proto.node))):
        node = proto.node[index]
        node.input[:] = [replacements.get(name, name) for name in node.input]
        if f"{node.name}:0" in replacements:
            del proto.node[index]


def _rename_output(proto: Message, key: str, tensor: str) -> str:
    """Rename the Identity through which a function returns a result after the signature's output key."""
    nodes = {node.name: node for node in proto.node}
    consumed = {get_node_name(name) for node in proto.node for name in node.input}
    node = nodes.get(get_node_name(tensor))
    is_available = key not in nodes and key.isascii() and key.isidentifier() and key[0] != "_"
    if (
        node is None
        or not is_available
        or node.name in consumed
        or not (node.op == "Identity" and "Identity" in node.name)
    ):
        return tensor
    node.name = key
    return f"{key}:0"
