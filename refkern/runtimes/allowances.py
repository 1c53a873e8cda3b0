"""Look up the extra tolerance that a runtime's approximations of elementary functions get."""

from refkern.runtimes import RUNTIMES
from refkern_kernels.accuracy import Allowance, Function

ALLOWANCES = {name: dict(runtime.allowances) for name, runtime in RUNTIMES.items()}


def get_allowances(runtime: str | None) -> dict[Function, Allowance]:
    """An unknown runtime gets, for each function, the largest allowance of any known runtime."""
    if runtime in ALLOWANCES:
        return ALLOWANCES[runtime]
    widest: dict[Function, Allowance] = {}
    for allowances in ALLOWANCES.values():
        for function, allowance in allowances.items():
            previous = widest.get(function, allowance)
            relative, absolute = max(previous.relative, allowance.relative), max(previous.absolute, allowance.absolute)
            widest[function] = Allowance("the widest known", relative, absolute)
    return widest
