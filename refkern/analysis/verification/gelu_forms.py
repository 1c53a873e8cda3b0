"""Recognize one form of GELU in place of another by its values, whether GELU is one op or several."""

from collections.abc import Callable, Iterable

import numpy as np

from refkern.analysis.numerics.comparison import Mismatch
from refkern.analysis.verification.wrong_output import Cause, is_reproduced
from refkern.ir.graph import Value, is_float_array
from refkern_kernels._arrays import Array
from refkern_kernels.activation import gelu, sigmoid

_FORMS: dict[str, Callable[[Array], Array]] = {
    "the exact GELU (erf)": lambda x: gelu(x, approximate=False),
    "GELU's tanh approximation": lambda x: gelu(x, approximate=True),
    "GELU's sigmoid approximation": lambda x: x * sigmoid(1.702 * x),
}
_MIN_WRONG_ELEMENTS = 4


def match_gelu_form(mismatch: Mismatch, operands: Iterable[Value]) -> Cause | None:
    """`operands` are those of the op, or of all the ops that were verified together."""
    shape = mismatch.mask.shape
    # Every form lies above -0.17, which rules out most other ops without any work.
    if np.count_nonzero(mismatch.mask) < _MIN_WRONG_ELEMENTS or not mismatch.expected.min() > -0.171:
        return None
    floats = [x.astype(float) for x in operands if is_float_array(x) and x.shape in (shape, shape[-1:])]
    inputs = [x for x in floats if x.shape == shape]
    if len(floats) == 2 and inputs:  # An input and a bias.
        inputs.append(floats[0] + floats[1])
    for x in inputs:
        results = {name: compute(x) for name, compute in _FORMS.items()}
        tolerance = 2 * mismatch.error_bound + 1e-6 * np.abs(x)
        expected_form = min(results, key=lambda name: np.abs(results[name] - mismatch.expected).max())
        if not np.all(np.abs(results.pop(expected_form) - mismatch.expected) <= tolerance):
            continue
        for name, y in results.items():
            if is_reproduced(mismatch, mismatch.actual - y, tolerance):
                return Cause(f"the values match {name} in place of {expected_form}, which the model specifies")
    return None
