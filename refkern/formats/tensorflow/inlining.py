"""Inline the function calls of a GraphDef. Branches and loop bodies stay functions."""

from collections.abc import Sequence

from refkern import limits
from refkern.formats.tensorflow.messages import Message, NodeDef
from refkern.formats.tensorflow.references import CALL_OPS, get_node_name, get_tensor_name


class InlinedGraph:
    """A graph without calls. A node keeps the name that it has in its function, with a suffix if that is in use."""

    def __init__(self, proto: Message) -> None:
        self.proto = proto
        self.library = {function.signature.name: function for function in proto.library.function}
        self.nodes: dict[str, Message] = {}
        self._results: dict[str, str] = {}  # For each output of a call, the tensor that it returns.
        self._used_names = {node.name for node in proto.node}
        for node in proto.node:
            self._add_node(node, node.name, [get_tensor_name(name, {}) for name in node.input], 0)
        for node in self.nodes.values():
            node.input[:] = [self.resolve(name) for name in node.input]

    def resolve(self, name: str) -> str:
        """The name of a tensor of the original graph after inlining."""
        for _ in range(len(self._results)):  # Bounded, since a malformed graph may have a cycle.
            if name not in self._results:
                break
            name = self._results[name]
        return name

    def _add_node(self, original: Message, name: str, inputs: Sequence[str], depth: int) -> None:
        callee = original.attr["f"].func.name if original.op in CALL_OPS else original.op
        if callee in self.library:
            self._inline_call(self.library[callee], name, inputs, depth + 1)
            return
        limits.require_size([len(self.nodes), 1 << 10])  # Nested calls can expand exponentially.
        node = self.nodes[name] = NodeDef()
        node.CopyFrom(original)
        node.name, node.input[:] = name, inputs

    def _inline_call(self, function: Message, call_name: str, inputs: Sequence[str], depth: int) -> None:
        limits.require_depth(depth)
        body = {node.name: node for node in function.node_def}
        names = {name: self._make_unique_name(name) for name in body}
        control_inputs = [name for name in inputs if name[0] == "^"]
        arguments = dict(zip((argument.name for argument in function.signature.input_arg), inputs))

        def rename_reference(reference: str) -> str:
            source = get_node_name(reference)
            if source in arguments:
                return f"^{get_node_name(arguments[source])}" if reference[0] == "^" else arguments[source]
            return get_tensor_name(reference, body).replace(source, names.get(source, f"{call_name}/{source}"), 1)

        for node in function.node_def:
            is_entry = all(get_node_name(name) in arguments for name in node.input)
            self._add_node(
                node,
                names[node.name],
                [*map(rename_reference, node.input), *(control_inputs if is_entry else ())],
                depth,
            )
        results = [rename_reference(function.ret[argument.name]) for argument in function.signature.output_arg]
        self._results |= {f"{call_name}:{index}": name for index, name in enumerate(results)}
        # A control dependency on the call becomes one on its results and its side effects.
        dependencies = [*map(get_node_name, results), *(names[name] for name in function.control_ret.values())]
        self.nodes[call_name] = NodeDef(name=call_name, op="NoOp", input=[f"^{name}" for name in dependencies])

    def _make_unique_name(self, name: str) -> str:
        name = name if name not in self._used_names else f"{name}_{len(self._used_names)}"
        self._used_names.add(name)
        return name
