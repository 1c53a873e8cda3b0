"""Find the settings and optimizer passes of a runtime that a fault depends on."""

import bisect
import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from refkern.analysis.numerics.comparison import compare_values
from refkern.analysis.verification.faults import Fault, find_failed_pass
from refkern.analysis.verification.runner import RuntimeRunner
from refkern.errors import RefkernError
from refkern.ir.graph import Node
from refkern.runtimes import SATURATION, Alternative

_MAX_PASS_ROUNDS = 4


@dataclass
class Workarounds:
    is_correct_with: dict[Alternative, bool] = field(default_factory=dict)
    passes: list[str] = field(default_factory=list)  # Those that cause the fault.
    disabled_optimizers: list[str] = field(default_factory=list)  # A list that was run, and avoids the fault.
    removed_nodes: list[Node] = field(default_factory=list)  # Their outputs are absent from the optimized graph.

    @property
    def implicates_optimizer(self) -> bool:
        settings = (setting for setting, is_correct in self.is_correct_with.items() if is_correct)
        return bool(self.passes) or any(setting.disables_optimizer for setting in settings)


def find_workarounds(runner: RuntimeRunner, fault: Fault, is_correct: Callable[..., bool]) -> Workarounds:
    """`is_correct(**options)` runs the fault's graph with those driver options, and verifies the result."""
    result = Workarounds()
    for setting in runner.runtime.alternatives:
        with contextlib.suppress(RefkernError):
            result.is_correct_with[setting] = is_correct(**setting.options)
    if result.implicates_optimizer and runner.runtime.applied_pass_pattern:
        with contextlib.suppress(RefkernError):
            result.passes, result.disabled_optimizers = _find_passes(runner, fault, is_correct)
    elif failed_pass := find_failed_pass(runner, fault.failure):
        result.passes = [failed_pass]
    if len(fault.graph.nodes) > 1:
        with contextlib.suppress(RefkernError, OSError):
            result.removed_nodes = _find_removed_nodes(runner, fault, result.implicates_optimizer)
    if result.implicates_optimizer:
        # The setting against saturation also keeps some layers from being fused, which avoids other faults by chance.
        for setting, avoids_fault in list(result.is_correct_with.items()):
            if avoids_fault and setting.avoided_fault == SATURATION and not _has_saturating_kernels(runner):
                del result.is_correct_with[setting]
    return result


def _find_passes(runner: RuntimeRunner, fault: Fault, is_correct: Callable[..., bool]) -> tuple[list[str], list[str]]:
    """The passes that cause the fault, and a minimal list to disable. A rewrite rule is preferred to its group."""

    def is_correct_without(names: list[str]) -> bool:
        with contextlib.suppress(RefkernError):
            return is_correct(disabled=names)
        return False

    def list_applied_passes(disabled: list[str]) -> list[str]:
        log = runner.try_run(fault.graph, fault.feed, log_passes=True, disabled=disabled).log
        names = (match[match.lastindex or 0] for match in re.finditer(runner.runtime.applied_pass_pattern, log))
        return [name for name in dict.fromkeys(names) if name not in disabled]

    if (rules := list(runner.runtime.rewrite_rules)) and is_correct_without(rules):
        index = bisect.bisect_left(range(1, len(rules)), True, key=lambda count: is_correct_without(rules[:count]))
        if is_correct_without([rules[index]]):
            return [rules[index]], [rules[index]]
    applied = list_applied_passes([])
    if passes := [name for name in applied if is_correct_without([name])]:
        return passes, passes[:1]
    # With one pass disabled, a later one may make the same rewrite.
    for _ in range(_MAX_PASS_ROUNDS):
        if is_correct_without(applied):
            for name in list(applied):
                if is_correct_without(remaining := [other for other in applied if other != name]):
                    applied = remaining
            return applied, applied
        applied += list_applied_passes(applied)
    return [], []


def _find_removed_nodes(runner: RuntimeRunner, fault: Fault, needs_optimization: bool) -> list[Node]:
    """Compare with the graph that the runtime saves, at the lowest optimization level that has the fault."""
    if not runner.runtime.applied_pass_pattern or fault.failure:
        return []
    path = runner.session.make_scratch_path(runner.model.format.suffix)
    setting = None if needs_optimization else runner.runtime.optimizer_off
    runner.run(fault.graph, fault.feed, optimized_path=str(path), **(setting.options if setting else {}))
    optimized = next(iter(runner.model.format.read(path).signatures.values()))
    remaining = {*optimized.producers, *optimized.constants}
    return [node for node in fault.graph.nodes if node.dependencies and remaining.isdisjoint(node.outputs)]


def _has_saturating_kernels(runner: RuntimeRunner) -> bool:
    if not (build_model := runner.model.format.build_saturation_model):
        return False
    content, feed, expected = build_model()
    path = runner.session.make_scratch_path(runner.model.format.suffix)
    path.write_bytes(content)
    with contextlib.suppress(RefkernError):
        actual = runner.session.run(path, feed, list(expected)).tensors
        return any(compare_values(y, actual[name]).is_wrong for name, y in expected.items())
    return False
