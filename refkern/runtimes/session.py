"""Run a runtime in a worker process, so that a crash or hang becomes a finding."""

import contextlib
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from refkern.errors import RefkernError
from refkern.ir.graph import Value
from refkern.runtimes import RUNTIMES, RuntimeSpec, worker
from refkern.runtimes.smoke_models import build_smoke_models

_START_TIMEOUT_SECONDS = 120
_SMOKE_TEST_TIMEOUT_SECONDS = 10
_PREAMBLES = ("Exception from", "Check '", "FrontEnd API failed")


class RuntimeFailure(RefkernError):
    """The runtime returned no outputs for a model."""

    def __init__(self, message: str, log: str = "", *, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason or message  # The runtime's own error, without the context that callers add to `message`.
        self.log = log  # What the runtime printed, followed by its error in full.


class RuntimeRefusal(RuntimeFailure):
    """The runtime raised an error of its own, or the system killed it."""


class RuntimeKilled(RuntimeRefusal):
    """The system killed the runtime with SIGKILL, which no fault in a kernel or a pass raises."""


class RuntimeCrash(RuntimeFailure):
    """The runtime died or hung. The message completes "the runtime ..."."""


class RuntimeTimeout(RuntimeCrash):
    """The runtime did not reply within the timeout."""


class WorkerError(RefkernError):
    """The worker or the driver failed. That says nothing about the runtime or the model."""


@dataclass
class InferenceResult:
    tensors: dict[str, Value]
    facts: dict[str, Any]
    log: str
    is_reused: bool  # Whether the driver had the model loaded from an earlier run, and so kept its state.


class Session(contextlib.AbstractContextManager["Session"]):
    """Starts the worker at once, so that it imports its runtime while the caller reads the model."""

    _version: str | None
    _machine: str
    _log_path: Path

    def __init__(
        self, runtime: str | RuntimeSpec, *, python: str | None = None, timeout: float = 120, **options: Any
    ) -> None:
        if isinstance(runtime, str) and runtime not in RUNTIMES:
            raise RefkernError(f"'{runtime}' is neither a runtime nor a file. Choose from {', '.join(RUNTIMES)}.")
        runtime = RUNTIMES[runtime] if isinstance(runtime, str) else runtime
        self.runtime = runtime.select_provider(options.get("provider"))
        self.python, self.timeout = str(python or sys.executable), timeout
        self.options = {**self.runtime.options, **{key: value for key, value in options.items() if value}}
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise RefkernError(f"The timeout must be a positive number of seconds, not {timeout!r}.")
        if not isinstance(provider := self.options.get("provider", "CPU"), str):
            raise RefkernError(f"provider is {provider!r}, expected a name such as 'CUDA'.")
        if provider.upper() != "CPU" and not self.runtime.has_providers:
            if self.runtime.has_user_driver:
                raise RefkernError("--provider needs a driver that declares its PROVIDERS.")
            raise RefkernError(
                f"{self.runtime.name} is run on the CPU only. "
                f"To check {provider}, capture its tensors for --against TENSORS.npz."
            )
        self._scratch_directory = tempfile.TemporaryDirectory(prefix="refkern-", ignore_cleanup_errors=True)
        self._file_counter = itertools.count()
        self._is_installation_verified = not self.runtime.formats  # Without a format there is no model to try.
        self._start()

    def __exit__(self, *exception: object) -> None:
        self._stop()
        self._scratch_directory.cleanup()

    @property
    def scratch_directory(self) -> Path:
        return Path(self._scratch_directory.name).absolute()

    def make_scratch_path(self, suffix: str) -> Path:
        return self.scratch_directory / f"{next(self._file_counter)}{suffix}"

    @property
    def version(self) -> str:
        if self._version is None:
            try:
                reply = self._receive(_START_TIMEOUT_SECONDS)
            except RuntimeCrash as crash:
                reply = {
                    "error": self._log_path.read_text(errors="replace").strip().rpartition("\n")[2] or f"it {crash}"
                }
            if "error" in reply and self.runtime.has_user_driver:
                raise RefkernError(f"Cannot load the driver {self.runtime.driver} in {self.python}: {reply['error']}")
            if "error" in reply:
                raise RefkernError(
                    f"Cannot start {self.runtime.name}: {reply['error']}. "
                    "Give --python an environment that has it, or install it with: "
                    f"{self.python} -m pip install {self.runtime.package}"
                )
            self._version, self._machine = reply["version"], reply["machine"].lower()
        return self._version

    @property
    def architecture(self) -> str:
        """The worker's CPU architecture. AArch64 is "arm64" on every operating system."""
        assert self.version
        return "arm64" if self._machine == "aarch64" else self._machine

    @property
    def label(self) -> str:
        """The runtime's name and version."""
        name = self.runtime.name
        return self.version if self.version.startswith(name) else f"{name} ({self.version})"

    def run(self, model: Path, inputs: Mapping[str, Value], outputs: Sequence[str], **options: Any) -> InferenceResult:
        try:
            result = self._request(model, inputs, outputs, options, self.timeout)
        except RuntimeCrash:
            if not self._is_installation_verified:
                self._verify_installation()
            raise
        self._is_installation_verified = True
        return result

    def _verify_installation(self) -> None:
        """Raise if the runtime also crashes on trivial models, since no op of the user's model is then at fault."""
        for path, inputs, outputs in build_smoke_models(self.runtime.formats[0], self.make_scratch_path):
            try:
                with contextlib.suppress(RuntimeRefusal):
                    self._request(path, inputs, outputs, {}, min(self.timeout, _SMOKE_TEST_TIMEOUT_SECONDS))
            except RuntimeCrash as crash:
                symptom = str(crash)
            else:
                self._is_installation_verified = True
                return
        if self.runtime.has_user_driver:
            raise RefkernError(f"The driver {self.runtime.driver} {symptom} even on trivial one-op models.")
        raise RefkernError(
            f"The installation of {self.runtime.name} is broken: it {symptom} even on trivial one-op models. "
            "Give --python another environment, or reinstall it with: "
            f"{self.python} -m pip install --force-reinstall {self.runtime.package}"
        )

    def _request(
        self, model: Path, inputs: Mapping[str, Value], outputs: Sequence[str], options: dict[str, Any], timeout: float
    ) -> InferenceResult:
        if self._process.poll() is not None and self._version:
            self._start()
        assert self.version and self._process.stdin
        inputs_file, outputs_file = str(self.make_scratch_path(".in")), str(self.make_scratch_path(".out"))
        request = {
            "model": str(model),
            "inputs": worker.save_value(dict(inputs), inputs_file),
            "inputs_file": inputs_file,
            "outputs": list(outputs),
            "outputs_file": outputs_file,
            "options": self.options | options,
        }
        log_offset = self._log_path.stat().st_size
        try:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            reply = self._receive(timeout)
            log = self._read_log(log_offset)
            if "worker_error" in reply:
                raise WorkerError(
                    f"The worker or driver that refkern runs {self.runtime.name} with failed, "
                    f"which is no fault of the runtime or the model: {reply['worker_error']}"
                )
            if "error" in reply:
                raise RuntimeRefusal(summarize_error(reply["error"], log), log + reply["error"])
            tensors = worker.load_value(reply["outputs"], outputs_file)
            return InferenceResult(tensors, reply["facts"], log, reply["is_reused"])
        except RuntimeCrash as crash:
            crash.log = self._read_log(log_offset)
            raise
        finally:
            for file in inputs_file, outputs_file:
                with contextlib.suppress(OSError):  # Windows keeps a mapped file until the directory is removed.
                    Path(file).unlink()

    def _read_log(self, offset: int) -> str:
        with self._log_path.open("rb") as log:
            log.seek(offset)
            return log.read().decode(errors="replace")

    def _start(self) -> None:
        self._version = None
        self._log_path, self._replies = self.make_scratch_path(".log"), queue.SimpleQueue[str]()
        command = [self.python, worker.__file__, str(self.runtime.driver_path), self._scratch_directory.name]
        # Loading a large model is mostly page faults, unless glibc's malloc asks for transparent huge pages.
        environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ}
        try:
            with self._log_path.open("wb") as log:
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, env=environment
                )
        except OSError as error:
            raise RefkernError(
                f"Cannot run {self.python}: {error.strerror}. Give the path of a Python interpreter."
            ) from None
        threading.Thread(target=_forward_replies, args=(self._process.stdout, self._replies), daemon=True).start()

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()

    def _receive(self, timeout: float) -> dict[str, Any]:
        try:
            if line := self._replies.get(timeout=min(timeout, threading.TIMEOUT_MAX)):
                return json.loads(line)
        except queue.Empty:
            self._stop()
            raise RuntimeTimeout(f"hangs (no answer in {timeout:g} s)") from None
        exit_code = self._process.wait()
        self._stop()
        if exit_code == -9:
            raise RuntimeKilled("it was killed, most likely for lack of memory. Try a smaller input, or --op.")
        raise RuntimeCrash(f"crashes ({signal.strsignal(-exit_code) if exit_code < 0 else f'exit code {exit_code}'})")


def _forward_replies(stream: IO[str], replies: queue.SimpleQueue[str]) -> None:
    with stream:
        for line in stream:
            if line.startswith("{"):
                replies.put(line)
    replies.put("")


def summarize_error(error: str, log: str) -> str:
    """A runtime's error in one line. TFLite Micro logs the reason; OpenVINO puts a stack trace before it."""
    log_lines = [line for line in log.splitlines() if not line.startswith("INFO")] if len(error) < 50 else []
    lines = [line for line in [*error.splitlines(), *log_lines[:2]] if line.strip() and not line.startswith(_PREAMBLES)]
    text = "; ".join(dict.fromkeys(lines)).replace(".; ", ". ").replace(":; ", ": ")
    return textwrap.shorten(text, 300, placeholder=" ...")
