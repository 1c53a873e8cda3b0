"""What refkern needs to know about a runtime. Other code reads these fields, and never tests a runtime's name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from refkern.errors import RefkernError
from refkern_kernels.accuracy import Allowance, Function

DriverOptions = Mapping[str, Any]  # JSON values that are passed to the driver's `run`.


@dataclass(frozen=True, eq=False)
class Alternative:
    """Another kernel set or configuration of a runtime, which `check` tries as a workaround for a fault."""

    description: str
    options: DriverOptions
    avoided_fault: str = ""  # The specific fault that it exists to avoid, if any. If it helps, that is the cause.
    disables_optimizer: bool = False


@dataclass(frozen=True)
class CpuFallback:
    """How to tell which nodes a provider left to the CPU. The driver takes the option "profile"."""

    provider: str  # The name of the CPU provider.
    profile_options: DriverOptions  # Under these, the profile has one event per node.
    event_suffix: str  # What follows a node's name in the name of its event.
    boundary_ops: Sequence[str]  # The ops that the runtime inserts between two providers.


@dataclass(frozen=True)
class RuntimeSpec:
    name: str  # As given to --against.
    formats: tuple[str, ...]
    driver: str | Path  # The file drivers/<driver>_driver.py, or the path of a user's driver.
    package: str  # The arguments of `pip install`.
    options: DriverOptions = field(default_factory=dict)
    alternatives: Sequence[Alternative] = ()
    options_for_constants: DriverOptions = field(default_factory=dict)  # Added for a model that has no inputs.

    # Arithmetic.
    profile: str | None = None  # The profile that reproduces its integer rounding.
    # The functions that it approximates less accurately than the common bound. Each value is the largest excess
    # measured over the function's whole domain, plus a margin for other CPUs.
    allowances: Mapping[Function, Allowance] = field(default_factory=dict)
    # It computes 16-bit layers in float32 and rounds a tensor only to return it, so the next op gets the fractions too.
    keeps_int16_fractions: bool = False

    # Capabilities.
    returns_sequences: bool = True
    maps_weight_files: bool = False  # Whether, on the CPU, it loads a model faster if the weights are in other files.
    has_providers: bool = False
    provider_names: Sequence[str] = ()  # All of them, if they are known without starting the runtime.
    provider_runtimes: Mapping[str, RuntimeSpec] = field(default_factory=dict)  # Replace it, by provider in upper case.
    cpu_fallback: CpuFallback | None = None
    conformance_case_fraction: float = 1  # Scales the default number of cases per op in `conform`.

    # Optimizer passes.
    # A regex for the names of the passes in its log. Its driver takes "log_passes", "disabled" and "optimized_path".
    applied_pass_pattern: str = ""
    failed_pass_pattern: str = ""  # A regex for the name of the pass that raised an error.
    rewrite_rules: Sequence[str] = ()  # These can be disabled like passes, but the log names only their group.

    @property
    def optimizer_off(self) -> Alternative | None:
        return next((alternative for alternative in self.alternatives if alternative.disables_optimizer), None)

    @property
    def has_user_driver(self) -> bool:
        return isinstance(self.driver, Path)

    @property
    def driver_path(self) -> Path:
        if isinstance(self.driver, Path):
            return self.driver
        return Path(__file__).parent / "drivers" / f"{self.driver}_driver.py"

    def select_provider(self, provider: object) -> RuntimeSpec:
        """The runtime through which `provider` is reached."""
        key, names = str(provider).upper(), [*self.provider_names, *self.provider_runtimes]
        if provider and names and key not in map(str.upper, names):
            raise RefkernError(f"provider is {provider!r}, expected one of {', '.join(names)} for {self.name}.")
        return self.provider_runtimes.get(key, self)
