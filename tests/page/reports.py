"""Synthetic reports for the tests of the HTML page."""

from dataclasses import dataclass

import numpy as np

from refkern.reporting.findings import Finding, InputNote, NodeRef
from refkern.reporting.report import Report


@dataclass(kw_only=True, eq=False)
class SampleFinding(Finding):
    kind = "wrong-op"
    text: str
    mask: object

    def format_lines(self):
        return self.text.split("\n")

    def get_mismatch_mask(self):
        return self.mask


@dataclass
class SampleReport(Report):
    ops: list
    text: str = "The verdict."

    def format_headline(self):
        return self.text

    def format_body(self):
        return [self.text]

    def get_layer_rows(self):
        return self.ops


def make_row(index, op="Add", name="", **values):
    return {"index": index, "op": op, "name": name, **values}


def make_finding(op, message="It is wrong.\nHere is why.", mask=None):
    return SampleFinding(nodes=[NodeRef(op["index"], op["op"], op["name"])], text=message, mask=mask)


def make_report_of_wrong_ops(name, op="Conv"):
    """2,000 wrong ops, with masks that do not compress."""
    mask = np.random.default_rng(0).random((2, 64, 64)) < 0.5
    ops = [
        make_row(i, op, f"{name}{i}", verdict="wrong", error_ratio=2.0 + i, magnitude=i / 7, reason=name)
        for i in range(2000)
    ]
    findings = [make_finding(op, f"{name} is wrong.\n{name}", mask) for op in ops]
    return SampleReport([*findings, InputNote(text="The input was generated.")], ops, name)
