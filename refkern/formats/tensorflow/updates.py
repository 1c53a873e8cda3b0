"""Rewrite variable updates as pure ops, in static single assignment form.

An update becomes an op that returns the variable's new value, and every later access reads that value. A branch,
loop or call that updates a variable returns the new value as an output.

An executed op that takes a variable and is not a known read counts as an update. If it cannot be rewritten, it is
marked with `UNSUPPORTED_ATTRIBUTE`, so that a run refuses it by name.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

import numpy as np

from refkern import limits
from refkern.formats.tensorflow.messages import Message, NodeDef
from refkern.formats.tensorflow.ops import register
from refkern.formats.tensorflow.references import (
    CALL_OPS,
    LOOP_OPS,
    find_ancestors,
    get_function_attributes,
    get_node_name,
    get_tensor_name,
)
from refkern.formats.tensorflow.tensors import RESOURCE, encode_dtype, write_array

# Node attributes: the type of the variable value that a node returns, and why a node cannot be computed.
UPDATE_ATTRIBUTE, UNSUPPORTED_ATTRIBUTE = "_refkern_update", "_refkern_unsupported"
# TensorFlow 1 reference variables. Any op can read one directly, without a ReadVariableOp.
REFERENCE_VARIABLES = ("Variable", "VariableV2")

_READS = (
    "ReadVariableOp",
    "ResourceGather",
    "ResourceGatherNd",
    "VariableShape",
    "VarIsInitializedOp",
    "IsVariableInitialized",
    "DisableCopyOnRead",
)
_CONTROL_FLOW_V1 = ("Switch", "RefSwitch", "Enter", "RefEnter")
_ALIASES = ("Identity", "RefIdentity", *_CONTROL_FLOW_V1)
_SCATTER_MODES = ("Update", "Add", "Sub", "Min", "Max")
_ROW_SCATTERS = {f"ResourceScatter{mode}": f"TensorScatter{mode}" for mode in _SCATTER_MODES}
_PURE_EQUIVALENTS = {
    **dict.fromkeys(["AssignVariableOp", "Assign"], "Identity"),
    **dict.fromkeys(["AssignAddVariableOp", "AssignAdd"], "AddV2"),
    **dict.fromkeys(["AssignSubVariableOp", "AssignSub"], "Sub"),
    "ResourceStridedSliceAssign": "TensorStridedSliceUpdate",
    **{f"ResourceScatterNd{mode}": f"TensorScatter{mode}" for mode in _SCATTER_MODES},
    **_ROW_SCATTERS,
}


@dataclass
class Updates:
    """What a graph or function does to each variable, by the variable's node name."""

    final_values: dict[str, str] = field(default_factory=dict)  # The tensor that the last update returns.
    unsupported: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # Node names.


def rewrite_updates(proto: Message, variables: Sequence[str]) -> Updates:
    """Rewrite a GraphDef in place. All its nodes are executed, and `variables` names those that are variables."""
    library = {function.signature.name: function for function in proto.library.function}
    rewriter = _Rewriter(proto.node, {f"{name}:0": name for name in variables}, library, depth=0)
    stored_count = len(library)
    updates = rewriter.rewrite()
    proto.library.function.extend(list(library.values())[stored_count:])
    return updates


class _Rewriter:
    """Rewrites the nodes of the main graph (depth 0) or of one function."""

    def __init__(self, nodes: Message, handles: dict[str, str], library: dict[str, Message], depth: int) -> None:
        limits.require_depth(depth)
        self.nodes, self.library, self.depth = nodes, library, depth
        self.by_name = {node.name: node for node in nodes}
        self.handles = handles  # The variable that each handle refers to, by tensor name.
        self.references = {node.name for node in nodes if node.op in REFERENCE_VARIABLES}
        self.accesses: dict[str, list[str]] = defaultdict(list)  # Node names by variable, in topological order.
        self.writes: dict[str, dict[str, int]] = defaultdict(dict)  # The output index by variable and node name.
        self.alias_ops: dict[str, set[str]] = defaultdict(set)
        self.ancestors: dict[str, set[str]] = {}

    def rewrite(self) -> Updates:
        if not self.handles:
            return Updates()
        # The edge from a NextIteration closes a loop.
        producers = {
            name: [] if node.op == "NextIteration" else list(map(get_node_name, node.input))
            for name, node in self.by_name.items()
        }
        for name in TopologicalSorter(producers).static_order():
            if name in self.by_name:
                self._record_access(self.by_name[name])
        updates = Updates()
        for variable, writes in self.writes.items():
            for name in writes:
                if reason := self._get_unsupported_reason(variable, self.by_name[name]):
                    self.by_name[name].attr[UNSUPPORTED_ATTRIBUTE].s = reason.encode()
        for variable, writes in self.writes.items():
            if unsupported := [name for name in writes if UNSUPPORTED_ATTRIBUTE in self.by_name[name].attr]:
                updates.unsupported[variable] = unsupported
            else:
                updates.final_values[variable] = self._chain_accesses(variable)
        for name in [name for variable in updates.final_values for name in self.writes[variable]]:
            if self.by_name[name].op in _PURE_EQUIVALENTS:
                self._replace_update(self.by_name[name])
        return updates

    def get_variable(self, reference: str) -> str | None:
        return self.handles.get(get_tensor_name(reference, self.by_name))

    def _record_access(self, node: Message) -> None:
        operands = [self.get_variable(name) for name in node.input if name[0] != "^"]
        variables = list(dict.fromkeys(filter(None, operands)))
        if not variables:
            return
        if node.op in _ALIASES and operands[0]:
            self.alias_ops[operands[0]].add(node.op)
            self.handles |= {f"{node.name}:{index}": operands[0] for index in (0, 1)}
            return
        for variable in variables:
            self.accesses[variable].append(node.name)
        if get_function_attributes(node) and not self.references.intersection(variables):
            self._rewrite_caller(node, operands)
        elif node.op in _PURE_EQUIVALENTS and operands[0]:
            self.writes[operands[0]][node.name] = 0
            if operands[0] in self.references:
                self.handles[f"{node.name}:0"] = operands[0]
        elif node.op not in _READS:
            for variable in variables:
                # Every op that has an adapter is pure, so it can only read a reference variable.
                if variable not in self.references or all(adapter.op != node.op for adapter in register):
                    self.writes[variable][node.name] = 0

    def _rewrite_caller(self, node: Message, operands: list[str | None]) -> None:
        """Give the node its own copies of its functions, which also return the variables that they update."""
        is_loop, callees = node.op in LOOP_OPS, get_function_attributes(node)
        arguments = operands if is_loop or node.op in CALL_OPS else operands[1:]
        variables = list(dict.fromkeys(filter(None, arguments)))
        is_known = "body" in node.attr if is_loop else "Tout" in node.attr
        if not is_known or any(callee.name not in self.library for callee in callees):
            self._mark_unsupported(node, variables, "passing a variable to this op is not implemented")
            return
        bodies = [_Callee.rewrite(self.library[callee.name], arguments, self) for callee in callees]
        results = bodies[0].results  # A loop's functions are its body, then its condition.
        if is_loop:
            is_static = results == arguments and not bodies[1].updated_variables
        else:
            is_static = all(body.results == results for body in bodies)
        self.handles |= {f"{node.name}:{index}": variable for index, variable in enumerate(results) if variable}
        if not is_static:
            reason = "a loop condition that updates a variable, or a choice between variables, is not implemented"
            self._mark_unsupported(node, variables, reason)
            return
        updated = [x for x in variables if any(x in body.updated_variables for body in bodies)]
        if not updated:
            return
        for index, variable in enumerate(updated, len(results)):
            self.writes[variable][node.name] = arguments.index(variable) if is_loop else index
        if is_loop:
            bodies[0].return_loop_values()
        else:
            node.attr["Tout"].list.type.extend([RESOURCE] * len(updated))
            for body in bodies:
                body.append_outputs(updated)
        for callee, body in zip(callees, bodies):
            limits.require_size([len(self.library), 1 << 14])  # Nested calls multiply the copies.
            while body.function.signature.name in self.library:
                body.function.signature.name += f"_{len(self.library)}"
            callee.name = body.function.signature.name
            self.library[callee.name] = body.function

    def _mark_unsupported(self, node: Message, variables: Sequence[str], reason: str) -> None:
        node.attr[UNSUPPORTED_ATTRIBUTE].s = reason.encode()
        for variable in variables:
            self.writes[variable][node.name] = 0

    def _get_unsupported_reason(self, variable: str, update: Message) -> str | None:
        if update.op not in _PURE_EQUIVALENTS and not get_function_attributes(update):
            return "passing a variable to this op is not implemented"
        others = [name for name in self.accesses[variable] if name != update.name]
        earlier = self._get_ancestors(update.name)
        later = [name for name in others if name not in earlier and update.name in self._get_ancestors(name)]
        aliases = self.alias_ops[variable]
        # Accesses in opposite TensorFlow 1 branches have no order, and need none.
        is_conditional = not aliases.isdisjoint(_CONTROL_FLOW_V1)
        if not is_conditional and (racing := [name for name in others if name not in earlier and name not in later]):
            return f"its variable is also accessed by '{racing[0]}', and the graph does not order the two"
        if is_conditional or variable in self.references:
            rereads = [name for name in later if f"{update.name}:0" not in self.by_name[name].input]
            if rereads or len(self.writes[variable]) > 1 or not aliases.isdisjoint(["Enter", "RefEnter"]):
                return "it updates a variable that is accessed again through a TensorFlow 1 reference, branch or loop"
        return None

    def _get_ancestors(self, name: str) -> set[str]:
        if name not in self.ancestors:
            self.ancestors[name] = find_ancestors(self.by_name, [name])
        return self.ancestors[name]

    def _chain_accesses(self, variable: str) -> str:
        """Connect each access to the update before it. Returns the output of the last update."""
        is_sequential = variable not in self.references and self.alias_ops[variable].isdisjoint(_CONTROL_FLOW_V1)
        current = ""
        for node in map(self.by_name.__getitem__, self.accesses[variable]):
            if current and is_sequential:
                node.input[:] = [current if self.get_variable(name) == variable else name for name in node.input]
            if node.name in self.writes[variable]:
                current = self._format_output(node, self.writes[variable][node.name])
        return current

    def _format_output(self, node: Message, index: int) -> str:
        argument = "z" if _PURE_EQUIVALENTS.get(node.op) in ("AddV2", "Sub") else "output"
        return f"{node.name}:{argument}:{index}" if self.depth else f"{node.name}:{index}"

    def _replace_update(self, node: Message) -> None:
        if node.op in _ROW_SCATTERS:
            # Row indices become index tuples of length 1. The leading axis allows for a scalar index.
            for input_index, axis, type_attribute in (1, -1, "Tindices"), (1, 0, "Tindices"), (2, 0, "dtype"):
                self._expand_input(node, input_index, axis, node.attr[type_attribute].type)
        node.op = _PURE_EQUIVALENTS[node.op]
        if node.op == "Identity":
            del node.input[0]
        dtype = node.attr["dtype" if "dtype" in node.attr else "T"].type
        for key in [key for key in node.attr if key[0] == "_" or key in ("dtype", "use_locking", "validate_shape")]:
            del node.attr[key]
        node.attr["T"].type = node.attr[UPDATE_ATTRIBUTE].type = dtype

    def _expand_input(self, node: Message, input_index: int, axis: int, dtype: int) -> None:
        """Insert an ExpandDims before one of the node's inputs."""
        expand = NodeDef(name=f"{node.name}/ExpandDims_{len(self.nodes)}", op="ExpandDims")
        constant = NodeDef(name=f"{expand.name}/dim", op="Const")
        write_array(np.array(axis, np.int32), constant.attr["value"].tensor)
        constant.attr["dtype"].type = expand.attr["Tdim"].type = encode_dtype(np.dtype(np.int32))
        expand.attr["T"].type = dtype
        expand.input[:] = [node.input[input_index], self._format_output(constant, 0)]
        node.input[input_index] = self._format_output(expand, 0)
        self.nodes.extend([constant, expand])


@dataclass
class _Callee:
    """A copy of a function, rewritten for the variables that one caller passes to it."""

    function: Message
    arguments: Mapping[str, str]  # An argument name for each variable.
    results: list[str | None]  # For each output that is a handle, its variable.
    updates: Updates

    @staticmethod
    def rewrite(original: Message, variables: Sequence[str | None], caller: _Rewriter) -> _Callee:
        function = type(original)()
        function.CopyFrom(original)
        pairs = [(argument.name, x) for argument, x in zip(function.signature.input_arg, variables) if x]
        handles = {f"{name}:0": variable for name, variable in pairs}
        rewriter = _Rewriter(function.node_def, handles, caller.library, caller.depth + 1)
        updates = rewriter.rewrite()
        results = [rewriter.get_variable(function.ret[output.name]) for output in function.signature.output_arg]
        return _Callee(function, {variable: name for name, variable in pairs}, results, updates)

    @property
    def updated_variables(self) -> set[str]:
        return {*self.updates.final_values, *self.updates.unsupported}

    def return_loop_values(self) -> None:
        """A loop body returns each handle that it takes, so the new value replaces the handle."""
        for output, variable in zip(self.function.signature.output_arg, self.results):
            if variable in self.updates.final_values:
                self.function.ret[output.name] = self.updates.final_values[variable]

    def append_outputs(self, variables: Sequence[str]) -> None:
        for index, variable in enumerate(variables):
            output = self.function.signature.output_arg.add(name=f"updated_variable_{index}", type=RESOURCE)
            self.function.ret[output.name] = self.updates.final_values.get(variable, self.arguments[variable])
