"""How often `check` reports exactly the op with an injected fault: `python -m benchmarks.injected_faults MODEL...`.

Each kind of fault is injected in turn at up to 12 evenly spaced ops of each model.
"""

import sys
from collections import Counter

import refkern
from benchmarks.files import find_input, find_models
from tests.support.faults import FAULTS, capture_with_fault, find_injection_targets

if __name__ == "__main__":
    tally: Counter[tuple[str, str]] = Counter()
    for path in find_models(sys.argv[1:]):
        model, inputs = refkern.load(path), find_input(path)
        for fault in FAULTS:
            nodes = find_injection_targets(model, inputs, fault)
            for index in nodes[:: -(-len(nodes) // 12) or 1]:
                report = refkern.check(model, inputs, against=capture_with_fault(model, inputs, fault, index))
                reported = {op.node.index for op in report.op_results if op.verdict == "wrong"}
                name = fault.__name__
                tally[name, "injected"] += 1
                tally[name, "found"] += index in reported
                tally[name, "others"] += len(reported - {index})
                if reported != {index}:
                    print(f"{path.name}: {name} at {model.graph.nodes[index]}: reported {reported}", file=sys.stderr)
    print("| Fault | Injected | Found at its op | Other ops reported |\n|---|---|---|---|")
    for name in (fault.__name__ for fault in FAULTS):
        counts = (str(tally[name, column]) for column in ("injected", "found", "others"))
        print("|", " | ".join([name.replace("_", " "), *counts]), "|")
