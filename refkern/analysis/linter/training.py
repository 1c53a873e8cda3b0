"""Training-only constructs in a graph that was exported for inference."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from refkern.analysis.linter import op_names
from refkern.analysis.linter.formatting import quote_names, summarize_nodes
from refkern.analysis.linter.scope import Scope, build_refs
from refkern.ir.graph import Node
from refkern.ir.traits import DATA_MOVEMENT, OpCategory
from refkern.ir.traversal import find_ancestors
from refkern.reporting.findings import Attribution, Finding, Severity
from refkern.reporting.formatting import pluralize

_INFERENCE_OPTIONS = "training=False in TensorFlow and Keras, model.eval() in PyTorch."
EXPORT_FOR_INFERENCE = f"Export for inference: {_INFERENCE_OPTIONS}"
_FLAG_PROPAGATING = DATA_MOVEMENT | {OpCategory.SWITCH, OpCategory.CAST, OpCategory.LOGIC}
# Gradient, optimizer and loss ops. Most have no adapter that could declare a category.
_TRAINING_OP = re.compile(
    r"Grad(V\d)?$|^(Resource)?(Sparse)?Apply|CrossEntropy|Loss$|Summary$|^(Gradient|Adam|Adagrad)$"
)
_TRAINING_NAME = re.compile(r"(?<![a-z])(loss|gradients|optimizer|train_op|train_step)(?![a-z])", re.IGNORECASE)


def _format_batch_norm_count(count: int) -> str:
    return f"{pluralize(count, 'batch norm')} {'is' if count == 1 else 'are'}"


@dataclass(kw_only=True, eq=False)
class BatchNormTrainingMode(Finding):
    kind = "batch-norm-training"
    attribution: Attribution = "model"
    lacks_statistics: bool

    def format_lines(self) -> Iterable[str]:
        state = "in training mode" + (", with no moving statistics" if self.lacks_statistics else "")
        yield f"{_format_batch_norm_count(len(self.nodes))} {state}: {summarize_nodes(self.nodes)}."
        yield "Mean and variance are computed from each batch, so a result depends on its batch."
        if self.lacks_statistics:
            yield "A converter that reads the missing variance as 0 causes exploding activations."
        yield EXPORT_FOR_INFERENCE


@dataclass(kw_only=True, eq=False)
class ConditionalBatchNorm(Finding):
    kind = "batch-norm-flag"
    attribution: Attribution = "model"
    flag: str
    uses_switch: bool

    def format_lines(self) -> Iterable[str]:
        control_flow = "Switch and Merge" if self.uses_switch else "a branch op"
        yield (
            f"{_format_batch_norm_count(len(self.nodes))} conditional on the input '{self.flag}' "
            f"through {control_flow}: {summarize_nodes(self.nodes)}."
        )
        yield "This is the training graph, and a converter cannot fold a conditional batch norm."
        yield f"Rebuild the graph with the constant False in place of '{self.flag}', load the weights and export."

    def get_json_fields(self) -> dict[str, Any]:
        return {"flag": self.flag}


@dataclass(kw_only=True, eq=False)
class LiveDropout(Finding):
    kind = "live-dropout"
    attribution: Attribution = "model"

    def format_lines(self) -> Iterable[str]:
        yield f"Dropout is active at {summarize_nodes(self.nodes)}, so the outputs are nondeterministic."
        yield EXPORT_FOR_INFERENCE


@dataclass(kw_only=True, eq=False)
class RandomOp(Finding):
    kind = "random-op"
    severity: Severity = "warning"

    def format_lines(self) -> Iterable[str]:
        yield f"The outputs depend on random numbers from {summarize_nodes(self.nodes)}, so no two runtimes agree."
        yield f"If the noise is intended, make it an input. Otherwise export for inference: {_INFERENCE_OPTIONS}"


@dataclass(kw_only=True, eq=False)
class TrainingOutput(Finding):
    kind = "training-output"
    severity: Severity = "warning"
    outputs: list[str]
    inference_outputs: list[str]

    def format_lines(self) -> Iterable[str]:
        subject = f"{pluralize(len(self.outputs), 'output')} {'appears' if len(self.outputs) == 1 else 'appear'}"
        yield f"{subject} to be for training only: {quote_names(self.outputs)}, from {summarize_nodes(self.nodes)}."
        remaining = quote_names(self.inference_outputs) if self.inference_outputs else "the predictions"
        yield f"Export again with only {remaining} as output."

    def get_json_fields(self) -> dict[str, Any]:
        return {"outputs": self.outputs}


class _Condition(NamedTuple):
    """A node runs only if the tensor `name` of `scope` has `required_value`."""

    scope: Scope
    name: str
    required_value: bool


def find_training_batch_norms(scopes: list[Scope]) -> Iterator[Finding]:
    training_nodes, lacks_statistics = [], False
    nodes_by_flag: dict[str, list[Node]] = defaultdict(list)
    for scope in scopes:
        for node in scope.find_live_nodes(OpCategory.BATCH_NORM):
            if _is_layer_norm(scope, node):
                continue
            if flag := _find_controlling_input(scope, node):
                nodes_by_flag[flag].append(node)
            elif is_in_training_mode(node) and not is_unreachable(scope, node):
                training_nodes.append(node)
                variance = scope.fold_operand(node, 4)
                lacks_statistics |= variance is not None and not variance.size
    if training_nodes:
        yield BatchNormTrainingMode(nodes=build_refs(training_nodes), lacks_statistics=lacks_statistics)
    for flag, nodes in nodes_by_flag.items():
        default = scopes[0].graph.get_tensor(flag).data
        yield ConditionalBatchNorm(
            severity="error" if default is None or default.any() else "warning",
            nodes=build_refs(nodes),
            flag=flag,
            uses_switch=any(scope.find_live_nodes(OpCategory.SWITCH) for scope in scopes),
        )


def is_in_training_mode(batch_norm: Node) -> bool:
    if batch_norm.op in op_names.FUSED_BATCH_NORM:
        return bool(batch_norm.attributes.get("is_training", True))
    # Before opset 14, ONNX signals training mode by the optional outputs.
    return bool(batch_norm.attributes.get("training_mode", batch_norm.version < 14 and any(batch_norm.outputs[1:])))


def _is_layer_norm(scope: Scope, node: Node) -> bool:
    """Layer and instance norms reshape each group of values into a channel, to reuse the training-mode kernel."""
    producer = scope.find_producer(node.inputs[0]) if node.inputs else None
    if not (is_in_training_mode(node) and producer and producer.op in op_names.RESHAPE):
        return False
    consumers = scope.walk_downstream(node.outputs[:1], {OpCategory.IDENTITY}, max_depth=3)
    if not any(consumer.op in op_names.RESHAPE for consumer in consumers):
        return False
    scale, variance = scope.fold_operand(node, 1), scope.fold_operand(node, 4)
    default_layout = "NHWC" if node.op in op_names.FUSED_BATCH_NORM else "NCHW"
    is_channels_first = node.attributes.get("data_format", default_layout) in ("NCHW", b"NCHW")
    is_untrained = variance is None or not variance.size or np.ptp(variance) == 0
    return bool(is_channels_first and is_untrained and (scale is None or np.all(scale == 1)))


def _find_conditions(scope: Scope, node: Node) -> Iterator[_Condition]:
    for name in node.dependencies:
        name = scope.find_source(name, {OpCategory.IDENTITY})
        switch = scope.producers.get(name)
        if switch and switch.category is OpCategory.SWITCH and len(switch.inputs) == 2:
            yield _Condition(scope, switch.inputs[1], switch.outputs.index(name) == 1)
    if scope.parent and (caller := scope.caller):
        if caller.category is OpCategory.BRANCH and caller.inputs:
            is_then_branch = any(graph is scope.graph and "then" in key for key, graph in caller.attributes.items())
            yield _Condition(scope.parent, caller.inputs[0], is_then_branch)
        yield from _find_conditions(scope.parent, caller)


def _find_controlling_input(scope: Scope, node: Node) -> str | None:
    """The model's input that decides whether the node runs."""
    for outer, condition, _ in _find_conditions(scope, node):
        if not outer.parent and (name := outer.find_source(condition, _FLAG_PROPAGATING)) in outer.graph.inputs:
            return name
    return None


def is_unreachable(scope: Scope, node: Node) -> bool:
    """Whether a constant condition disables the node."""
    for condition in _find_conditions(scope, node):
        value = condition.scope.fold_constant(condition.name)
        if value is not None and bool(value.any()) != condition.required_value:
            return True
    return False


def find_random_ops(scopes: list[Scope]) -> Iterator[Finding]:
    dropouts: list[Node] = []
    other_nodes: list[Node] = []
    for scope in scopes:
        for node in scope.find_live_nodes(OpCategory.DROPOUT, OpCategory.RANDOM):
            if is_unreachable(scope, node):
                continue
            if node.category is OpCategory.DROPOUT:
                if _is_dropout_active(scope, node):
                    dropouts.append(node)
            elif _is_dropout_mask(scope, node):
                dropouts.append(node)
            else:
                other_nodes.append(node)
    if dropouts:
        yield LiveDropout(nodes=build_refs(dropouts))
    if other_nodes:
        yield RandomOp(nodes=build_refs(other_nodes))


def _is_dropout_active(scope: Scope, node: Node) -> bool:
    if not any(node.inputs[2:]):
        return False
    ratio, training_mode = scope.fold_operand(node, 1), scope.fold_operand(node, 2)
    return bool((training_mode is None or training_mode.any()) and (ratio is None or ratio.any()))


def _is_dropout_mask(scope: Scope, node: Node) -> bool:
    """Whether the random values are thresholded to 0 or 1, and then multiply or select."""
    if node.op == op_names.BERNOULLI:
        thresholds = [node]
    else:
        affine = DATA_MOVEMENT | {OpCategory.ADD, OpCategory.MULTIPLY, OpCategory.CAST}
        descendants = scope.walk_downstream(node.outputs, affine, max_depth=4)
        thresholds = [other for other in descendants if other.category in (OpCategory.FLOOR, OpCategory.COMPARE)]
    masks = [name for threshold in thresholds for name in threshold.outputs]
    consumers = scope.walk_downstream(masks, DATA_MOVEMENT | {OpCategory.CAST, OpCategory.DIVIDE}, max_depth=3)
    return any(consumer.category in (OpCategory.MULTIPLY, OpCategory.SELECT) for consumer in consumers)


def find_training_outputs(scopes: list[Scope]) -> Iterator[Finding]:
    scope, graph = scopes[0], scopes[0].graph
    training_nodes = {node for node in scope.live_nodes if _TRAINING_OP.search(node.op)}
    nodes_by_output = {}
    for name in graph.outputs:
        if training_nodes and (ancestors := [node for node in find_ancestors(graph, [name]) if node in training_nodes]):
            nodes_by_output[name] = ancestors[-1]
        elif producer := scope.producers.get(source := scope.find_source(name)):
            aliases = [alias for alias, target in graph.aliases.items() if target == name]
            has_auxiliary_outputs = producer.category in (OpCategory.BATCH_NORM, OpCategory.DROPOUT)
            is_auxiliary = has_auxiliary_outputs and source != producer.outputs[0]
            if is_auxiliary or any(map(_TRAINING_NAME.search, [name, *aliases])):
                nodes_by_output[name] = producer
    if nodes_by_output:
        yield TrainingOutput(
            nodes=build_refs(nodes_by_output.values()),
            outputs=list(nodes_by_output),
            inference_outputs=[name for name in graph.outputs if name not in nodes_by_output],
        )
