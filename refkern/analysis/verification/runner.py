"""Run a model in a runtime: unmodified, with its intermediate tensors exposed, or as a subgraph."""

import bisect
import contextlib
import functools
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from refkern.analysis.numerics.tolerance import TolerancePolicy
from refkern.analysis.verification.graph_verifier import is_capturable
from refkern.io.weight_files import WeightFiles
from refkern.ir.graph import Graph, Node, Value
from refkern.ir.subgraph import find_constant_nodes
from refkern.ir.traversal import find_ancestors, find_consumers
from refkern.model import Model
from refkern.runtimes import RuntimeSpec
from refkern.runtimes.session import InferenceResult, RuntimeCrash, RuntimeFailure, RuntimeRefusal, Session, WorkerError

_SEARCH_TIMEOUT_SECONDS = 15
_MIN_SHARED_BYTES = 1 << 16


@dataclass
class _LoadedGraph:
    """A graph that every sample runs. It is written once, and the driver may keep it loaded."""

    graph: Graph
    exposed: Graph
    has_further_runs: bool
    instance: str  # Another name makes the driver load it anew.
    paths: dict[Graph, Path] = field(default_factory=dict)
    invocation_counts: dict[Graph, int] = field(default_factory=dict)
    constant_tensors: dict[str, Value] | None = None


@dataclass
class RuntimeRunner(contextlib.AbstractContextManager["RuntimeRunner"]):
    session: Session
    model: Model
    policy: TolerancePolicy
    _loaded: _LoadedGraph | None = None

    def __exit__(self, *exception: object) -> None:
        self._release()
        for path in self._weight_files.paths if self._weight_files else ():
            self._remove(path)
        del self._weight_files

    @functools.cached_property
    def _weight_files(self) -> WeightFiles | None:
        """Shared by all copies of the model. Some other providers leave ops with such weights to the CPU."""
        if self.runtime.maps_weight_files and self.session.options.get("provider", "CPU").upper() == "CPU":
            return WeightFiles(functools.partial(self.session.make_scratch_path, ".weights"), _MIN_SHARED_BYTES)
        return None

    @property
    def runtime(self) -> RuntimeSpec:
        return self.session.runtime

    def keep_loaded(self, graph: Graph, *, has_further_runs: bool) -> None:
        """Let the runs of `graph` that ask to `reuse` it share one loaded model, and so its state."""
        self._release()
        exposed = self.expose_tensors(graph)
        if has_further_runs:  # The next step starts from them.
            exposed = replace(exposed, outputs=(*exposed.outputs, *find_variables(graph)))
        self._loaded = _LoadedGraph(graph, exposed, has_further_runs, uuid.uuid4().hex)

    def reload(self) -> None:
        """Make the next runs start from a newly loaded model."""
        if self._loaded:
            self._loaded.instance, self._loaded.invocation_counts = uuid.uuid4().hex, {}

    def get_invocation_count(self, graph: Graph, *, exposed: bool = False) -> int:
        """How often the driver has run `graph`, or its exposed copy, since it last loaded it."""
        if not self._loaded or graph is not self._loaded.graph:
            return 0
        return self._loaded.invocation_counts.get(self._loaded.exposed if exposed else graph, 0)

    def run(self, graph: Graph, feed: Mapping[str, Value], *, reuse: bool = False, **options: Any) -> InferenceResult:
        """The outputs of `graph`, with the runtime's default optimizations unless the driver's `options` differ."""
        if not graph.inputs:
            options = {**self.runtime.options_for_constants, **options}
        inputs, loaded = {name: feed[name] for name in graph.inputs if name in feed}, self._loaded
        if not loaded or graph not in (loaded.graph, loaded.exposed):
            path = self._write(graph)
            try:
                return self._run_file(path, graph, inputs, **options)
            finally:
                self._remove(path)
        if graph not in loaded.paths:
            loaded.paths[graph] = self._write(graph)
        if not reuse:
            return self._run_file(loaded.paths[graph], graph, inputs, **options)
        count = loaded.invocation_counts.pop(graph, 0)
        result = self._run_file(loaded.paths[graph], graph, inputs, instance=loaded.instance, **options)
        loaded.invocation_counts[graph] = 1 + count * result.is_reused
        return result

    def try_run(self, graph: Graph, feed: Mapping[str, Value], **options: Any) -> InferenceResult | RuntimeFailure:
        try:
            return self.run(graph, feed, **options)
        except RuntimeFailure as failure:
            return failure

    def can_run(self, graph: Graph, feed: Mapping[str, Value], **options: Any) -> bool:
        return isinstance(self.try_run(graph, feed, **options), InferenceResult)

    def capture_tensors(
        self, graph: Graph, feed: Mapping[str, Value], *, reuse: bool = False, **options: Any
    ) -> dict[str, Value]:
        """The outputs of every node."""
        loaded = self._loaded if reuse and self._loaded and graph is self._loaded.graph else None
        exposed, reuse = (loaded.exposed, loaded.has_further_runs) if loaded else (self.expose_tensors(graph), False)
        tensors = self.run(exposed, feed, reuse=reuse, **options).tensors if exposed.outputs else {}
        if not loaded:
            return tensors | self._capture_constants(graph, options)
        if loaded.constant_tensors is None:
            loaded.constant_tensors = self._capture_constants(graph, options)
        return tensors | loaded.constant_tensors

    def expose_tensors(self, graph: Graph) -> Graph:
        """`graph` with its intermediate tensors as outputs, except weights, whose consumers would get other kernels."""
        hidden_ops = () if self.runtime.returns_sequences else self.model.format.sequence_ops
        nodes = [node for node in find_input_dependent_nodes(graph) if node.op not in hidden_ops]
        return replace(graph, outputs=_select_outputs(graph, nodes))

    def is_original_file(self, graph: Graph) -> bool:
        """Whether `run` passes the user's own file for `graph`, rather than one from refkern's writer."""
        is_frozen_copy = self.model.format.build_original_file_options is not None
        return graph is next(iter(self.model.file.signatures.values())) and not is_frozen_copy

    def find_first_crash(self, graph: Graph, feed: Mapping[str, Value]) -> Node | None:
        """The earliest node that crashes the runtime, by bisection."""

        def is_crashing_prefix(node_count: int) -> bool:
            outputs = _select_outputs(graph, graph.nodes[:node_count])
            needed = {*graph.nodes[:node_count], *find_ancestors(graph, outputs)}
            prefix = replace(graph, nodes=[node for node in graph.nodes if node in needed], outputs=outputs)
            return isinstance(self.try_run(prefix, feed), RuntimeCrash)

        with self.limit_timeout():
            index = bisect.bisect_left(range(1, len(graph.nodes)), True, key=is_crashing_prefix)
        return graph.nodes[index] if graph.nodes else None

    @contextlib.contextmanager
    def limit_timeout(self, enabled: bool = True) -> Iterator[None]:
        """Shorten the timeout during a search in which many runs may hang."""
        timeout = self.session.timeout
        self.session.timeout = min(timeout, _SEARCH_TIMEOUT_SECONDS) if enabled else timeout
        try:
            yield
        finally:
            self.session.timeout = timeout

    def _run_file(self, path: Path, graph: Graph, inputs: Mapping[str, Value], **options: Any) -> InferenceResult:
        """A list in place of a declared tensor is a mistake in a user's driver, and no wrong value of the runtime."""
        result = self.session.run(path, inputs, graph.outputs, **options)
        for name, value in result.tensors.items() if self.runtime.has_user_driver else ():
            tensor = graph.get_tensor(name)
            if isinstance(value, list | dict) and tensor.dtype is not None and not tensor.container:
                raise WorkerError(f"The driver returned a {type(value).__name__} for '{name}', expected a NumPy array.")
        return result

    def _capture_constants(self, graph: Graph, options: dict[str, Any]) -> dict[str, Value]:
        if nodes := find_constant_nodes(graph):
            weights = replace(graph, nodes=nodes, inputs=(), outputs=_select_outputs(graph, nodes))
            with contextlib.suppress(RuntimeRefusal, RuntimeCrash):
                return self.run(weights, {}, **options).tensors
        return {}

    def _write(self, graph: Graph) -> Path:
        """A file that holds `graph`: the user's own if possible."""
        source, path = self.model.file.source, self.session.make_scratch_path(self.model.format.suffix)
        is_original = self.is_original_file(graph)
        if is_original and isinstance(source, Path) and source.suffix == path.suffix:
            return source.absolute()
        if is_original and isinstance(source, bytes):
            path.write_bytes(source)
        else:
            self.model.format.save(self.model.file, graph, path, self._weight_files)
        return path

    def _remove(self, path: Path) -> None:
        """Remove a file that `_write` wrote, with its external weights. The user's own file stays."""
        if path.parent != self.session.scratch_directory:
            return
        for written in path.parent.glob(f"{path.name}*"):
            with contextlib.suppress(OSError):  # Windows keeps a mapped file until the directory is removed.
                written.unlink()

    def _release(self) -> None:
        for path in self._loaded.paths.values() if self._loaded else ():
            self._remove(path)
        self._loaded = None


def find_variables(graph: Graph) -> list[str]:
    """The tensors that the graph's nodes update in place."""
    return [name for name in find_consumers(graph) if graph.get_tensor(name).is_variable and name not in graph.outputs]


def find_input_dependent_nodes(graph: Graph) -> list[Node]:
    constant_nodes = set(find_constant_nodes(graph))
    return [node for node in graph.nodes if node not in constant_nodes]


def is_fully_exposed(graph: Graph) -> bool:
    """Whether the graph's outputs are already all the tensors that can be captured."""
    has_all_outputs = set(_select_outputs(graph, graph.nodes)) == set(graph.outputs)
    return has_all_outputs and not find_constant_nodes(graph) and not find_variables(graph)


def _select_outputs(graph: Graph, nodes: list[Node]) -> tuple[str, ...]:
    """The outputs of `nodes` to capture. An unused output after the first is scratch space in some runtimes."""
    used = {*find_consumers(graph), *graph.outputs}
    names = (name for node in nodes for index, name in enumerate(node.outputs) if index == 0 or name in used)
    return tuple(name for name in names if is_capturable(graph, name))
