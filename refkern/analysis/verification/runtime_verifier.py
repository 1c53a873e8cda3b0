"""Verify a runtime on one sample after another, each for one or more steps, with the model loaded once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from refkern.analysis.numerics.comparison import VerificationResult
from refkern.analysis.verification.findings import Crash, UnrepeatableRun, UnverifiedStep
from refkern.analysis.verification.isolation import isolate_nodes
from refkern.analysis.verification.model_faults import EndlessLoopError, require_termination, require_valid_input
from refkern.analysis.verification.providers import find_placement
from refkern.analysis.verification.repeatability import is_repeatable, to_unrepeatable_run
from refkern.analysis.verification.results import ModelResult, SampleResult
from refkern.analysis.verification.runner import RuntimeRunner
from refkern.analysis.verification.sample_verifier import StateLostError, verify_sample
from refkern.analysis.verification.state import CarriedState, has_state
from refkern.errors import RefkernError, UnsupportedError
from refkern.execution.interpreter import run_graph
from refkern.inputs.binding import Feed
from refkern.inputs.roles import find_state_outputs
from refkern.inputs.steps import build_next_feed
from refkern.ir.graph import Graph, Node, Value
from refkern.ir.subgraph import extract_subgraph
from refkern.model import Model, apply_input_overrides
from refkern.runtimes.session import RuntimeRefusal

type Signature = list[tuple[str, str]]  # The names and declared types of a graph's inputs and outputs.


@dataclass
class RuntimeVerifier:
    runner: RuntimeRunner
    model: Model
    nodes: list[Node]  # The ones to verify.
    result: ModelResult
    steps: int
    has_further_runs: bool  # Whether there is more than one sample or step.
    repeats_first_run: bool
    advance: Callable[[], None]
    _has_timed_out: bool = False
    _loaded: tuple[Signature, Graph] | None = None
    _overridden: set[str] = field(default_factory=set)

    def verify_steps(self, feed: Feed) -> bool:
        """Add the steps that start with `feed` to the result. False if the model does not terminate on it."""
        state = CarriedState() if has_state(self.model.graph) else None
        for step in range(1, self.steps + 1):
            try:
                sample = self._verify_step(feed, state)
                self.result.add(feed, sample)
            except EndlessLoopError as error:
                self._record_endless_loop(feed, error)
                return False
            except RefkernError as error:
                if step == 1:
                    raise
                self._record_unverified_step(feed, error)
                break
            if step < self.steps:
                feed = self._build_next_feed(feed, sample)
        return True

    def _verify_step(self, feed: Feed, state: CarriedState | None) -> SampleResult:
        runner, is_first = self.runner, not self.result.node_results
        if self._has_timed_out and feed.generated:
            require_termination(runner, self.model.graph, feed.values)
        graph, values = self._load_graph(feed, state)

        def verify(advance: Callable[[], None] = lambda: None) -> SampleResult:
            sample = self.result.start_sample(graph, values, feed)
            is_repeated = is_first and self.repeats_first_run and is_repeatable(graph)
            return verify_sample(runner, sample, advance, state, is_repeated=is_repeated)

        was_used = runner.get_invocation_count(graph) > 0 and not state
        try:
            sample = verify(self.advance)
        except RuntimeRefusal as refusal:
            if len(self.nodes) >= len(self.model.graph.nodes):
                raise
            hint = "That is refkern's copy of the ops that --op selects. Omit --op to run the original file."
            raise RuntimeRefusal(f"{refusal}\n{hint}", reason=refusal.reason) from None
        if feed.generated and any(isinstance(error, Crash) for error in sample.errors):
            require_valid_input(runner, graph, values)
        if was_used and (new_errors := sample.find_new_errors()) and is_repeatable(graph):
            runner.reload()  # The diagnosis assumed that the input alone causes each error.
            if not (repeated := verify()).errors:
                sample = repeated
                sample.findings.append(to_unrepeatable_run(new_errors[0]))
        if is_first:
            self.result.placement = find_placement(runner, graph, values, sample.driver_facts)
        return sample

    def _load_graph(self, feed: Feed, state: CarriedState | None) -> tuple[Graph, Mapping[str, Value]]:
        """The graph to run, which is the previous one if that accepts this feed, and its inputs."""
        runner = self.runner
        overridden = {name for name in feed.values if self.model.graph.get_tensor(name).data is not None}
        if overridden != self._overridden:
            self._overridden, self._loaded = overridden, None
            runner.model = self.result.model = apply_input_overrides(self.model, overridden)
        graph, values = _select_subgraph(runner, feed.values, self.nodes)
        signature = [(name, str(graph.get_tensor(name))) for name in (*graph.inputs, *graph.outputs)]
        if not self._loaded or self._loaded[0] != signature:
            self._loaded = signature, graph
            runner.keep_loaded(graph, has_further_runs=self.has_further_runs)
        elif (state and feed.step == 1) or any(isinstance(error, UnrepeatableRun) for error in self.result.errors):
            runner.reload()
        return self._loaded[1], values

    def _build_next_feed(self, feed: Feed, sample: SampleResult) -> Feed:
        """The runtime's outputs are fed back, unless they are wrong or only some ops were run."""
        graph, outputs = self.runner.model.graph, sample.outputs
        names = find_state_outputs(graph).values()
        if names and (sample.errors or not all(name in outputs for name in names)):
            outputs = run_graph(graph, feed.values, self.runner.policy.create_context())
        return build_next_feed(graph, feed, outputs)

    def _record_endless_loop(self, feed: Feed, error: EndlessLoopError) -> None:
        self._has_timed_out = True
        unchecked = VerificationResult("unchecked", "the model does not terminate on this input")
        sample = self.result.start_sample(self.runner.model.graph, feed.values, feed)
        sample.node_results, sample.findings = dict.fromkeys(self.nodes, unchecked), [error.finding]
        self.result.add(feed, sample)

    def _record_unverified_step(self, feed: Feed, error: RefkernError) -> None:
        if isinstance(error, StateLostError) and self.result.errors:
            return  # A crash, which is reported, restarted the runtime.
        sample = self.result.start_sample(self.runner.model.graph, feed.values, feed)
        sample.findings.append(UnverifiedStep(runtime=self.runner.runtime.name, reason=str(error)))
        self.result.add(feed, sample)


def _select_subgraph(
    runner: RuntimeRunner, feed: Mapping[str, Value], nodes: list[Node]
) -> tuple[Graph, Mapping[str, Value]]:
    graph = runner.model.graph
    if len(nodes) >= len(graph.nodes):
        return graph, feed
    try:
        return isolate_nodes(runner.policy, graph, feed, nodes)
    except UnsupportedError:  # The reference cannot compute their operands, so the runtime's are used.
        return extract_subgraph(graph, nodes, {**feed, **runner.capture_tensors(graph, feed)})
