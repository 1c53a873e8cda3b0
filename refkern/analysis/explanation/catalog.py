"""Every adapter of every format with its declared kernels and rounding rules, and their lookup by name."""

import difflib
import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass

from refkern.analysis.explanation.source import Source
from refkern.errors import RefkernError
from refkern.execution.format import strip_release
from refkern.execution.registry import Adapter, Function
from refkern.formats import FORMAT_NAMES, load_format
from refkern_kernels.rounding import Lanes, Rounding

FORMAT_TITLES = {"tflite": "TFLite", "onnx": "ONNX", "tensorflow": "TensorFlow"}

# Each line lists the normalized names of one op. Names that normalize to the same string need no line.
_SYNONYMS = """
conv conv2d convolution
depthwiseconv2d depthwiseconv2dnative depthwiseconv depthwise
convtranspose transposeconv conv2dbackpropinput conv2dtranspose deconv
conv3dtranspose conv3dbackpropinput
fullyconnected gemm dense linear
matmul batchmatmul
batchnormalization fusedbatchnorm batchnorm
layernormalization layernorm
instancenormalization instancenorm
groupnormalization groupnorm
rmsnormalization rmsnorm
lrn localresponsenormalization
averagepool averagepool2d avgpool
maxpool maxpool2d
sigmoid logistic
concat concatenation
div realdiv divide
sub subtract
mul multiply
clip clipbyvalue clamp
reducemean mean
reducesum sum
reducemax max
reducemin min
reduceprod prod
reduceall all
reduceany any
maximum max
minimum min
and logicaland
or logicalor
not logicalnot
greaterequal greaterorequal
lessequal lessorequal
select where
expanddims unsqueeze
broadcastto expand
quantize quantizelinear requantize requantization
dequantize dequantizelinear
resize resizebilinear
lstm unidirectionalsequencelstm
rnn unidirectionalsequencernn
loop while
"""


@dataclass(frozen=True)
class Entry:
    format: str
    adapter: Adapter

    @property
    def source(self) -> Source:
        return Source(self.adapter.function)

    @property
    def label(self) -> str:
        """Such as "Softmax from opset 13"."""
        adapter = self.adapter
        domain = f" ({adapter.domain})" if adapter.domain else ""
        opset = f" from opset {adapter.since}" if adapter.since > 1 else ""
        types = f" on {' '.join(sorted(adapter.types))}" if adapter.types else ""
        return adapter.op + domain + opset + types

    @property
    def signature(self) -> str:
        """The operands, then the attributes with the format's defaults, to float32 precision."""
        _, *parameters = inspect.signature(self.adapter.function).parameters.values()
        unannotated = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
        return re.sub(r"\d+\.\d{8,}(e-?\d+)?", lambda number: f"{float(number[0]):.7g}", str(unannotated))

    @property
    def kernels(self) -> list[Source]:
        """The declared kernels, the main one first."""
        return [Source(strip_partial(kernel)) for kernel in self.adapter.kernels]

    @property
    def rule_kernels(self) -> list[Source]:
        """The kernels that implement the rounding rules, that of the main rule in the default profile first."""
        rules = [rule for by_runtime in self.rules.values() for rule in by_runtime.values()]
        variants = [variant for rule in rules for variant in split_lanes(rule)]
        sources = [Source(strip_partial(kernel)) for kernel in filter(None, map(get_rule_kernel, variants))]
        return [source for source in dict.fromkeys(sources) if source.is_kernel]

    @property
    def all_kernels(self) -> list[Source]:
        """The declared kernels and those of the rules, without NumPy's functions."""
        return [source for source in dict.fromkeys([*self.kernels, *self.rule_kernels]) if source.is_kernel]

    @property
    def rules(self) -> dict[str, dict[str, object]]:
        """For each profile field that the adapter declares, the rule of each runtime."""
        return {field: dict(self._iter_runtime_rules(field)) for field in self.adapter.rules}

    def _iter_runtime_rules(self, field: str) -> Iterator[tuple[str, object]]:
        """An older release is listed only if its rule differs from that of the current one."""
        profiles = load_format(self.format).profiles
        builtin_rules = {like: getattr(profile, field) for like, profile in profiles.items()}
        rules = {like: getattr(profiles[like], f"{field}_delegable", rule) for like, rule in builtin_rules.items()}
        for like, rule in rules.items():
            if like == strip_release(like) or rule is not rules[strip_release(like)]:
                yield like if rule is builtin_rules[like] else f"{like} if XNNPACK accepts the node", rule


def split_lanes(rule: object) -> list[object]:
    """The vector rule and the tail rule of a SIMD kernel, or else the rule itself."""
    return [rule.vector, rule.tail] if isinstance(rule, Lanes) else [rule]


def get_rule_kernel(rule: object) -> Function | None:
    return rule.apply if isinstance(rule, Rounding) else getattr(rule, "kernel", None)


def strip_partial(function: Function) -> Function:
    return function.func if isinstance(function, functools.partial) else function


def list_entries() -> list[Entry]:
    return [Entry(name, adapter) for name in FORMAT_NAMES for adapter in load_format(name).registry]


def normalize_name(name: str) -> str:
    """An op's name without its case, punctuation, namespace or version: `tf.raw_ops.AddV2` is `add`."""
    unqualified = re.split(r"[.:]", name)[-1]
    return re.sub(r"(?<=.)v\d$", "", re.sub(r"[\W_]", "", unqualified.lower()))


def find_synonyms(normalized_name: str) -> set[str]:
    groups = map(str.split, _SYNONYMS.splitlines())
    return {normalized_name, *(name for group in groups if normalized_name in group for name in group)}


def find_entries(name: str) -> list[Entry]:
    """The adapters of the op `name` in every format, or else those that declare a kernel of that name."""
    key, entries = normalize_name(name), list_entries()
    for synonyms in map(find_synonyms, (key, key.removeprefix("flex"))):
        if matches := [entry for entry in entries if normalize_name(entry.adapter.op) in synonyms]:
            return matches
    if matches := [entry for entry in entries if key in [normalize_name(k.name) for k in entry.all_kernels]]:
        return matches
    ops: dict[str, str] = {}
    for entry in entries:
        ops.setdefault(normalize_name(entry.adapter.op), entry.adapter.op)
    similar = difflib.get_close_matches(key, ops, 4, 0.7) + [other for other in ops if key and key in other]
    suggestions = list(dict.fromkeys(ops[other] for other in similar))[:6]
    hint = f" Did you mean {', '.join(suggestions)}?" if suggestions else ""
    raise RefkernError(f"No op or model file is named '{name}'.{hint} `refkern ops` lists every op.")
