import numpy as np

from refkern.formats.tflite.builder import make_input, make_output
from tests.support import DataGenerator, make_case
from tests.support.tflite_graphs import build_binary_graph, build_graph

data = DataGenerator()
VECTOR, COUNT = (np.float32, (3,)), (np.int32, (1,))
PAIR, FLOAT = [make_input(np.float32([1, -2, 3])), make_input(np.float32([8, 4, 0.5]))], [make_output(np.float32)]
SUM, PRODUCT, DIFFERENCE = (build_binary_graph(op, *VECTOR) for op in ("ADD", "MUL", "SUB"))
NO_TFLM = {"tflm": "it lacks the op"}
LOOP = {
    "cond_subgraph": build_graph(
        "i x", [("LESS", "i n", "go")], "go", i=COUNT, x=VECTOR, n=np.int32([5]), go=(bool, (1,))
    ),
    "body_subgraph": build_graph(
        "i x",
        [("ADD", "i one", "j"), ("ADD", "x x", "y")],
        "j y",
        i=COUNT,
        j=COUNT,
        x=VECTOR,
        y=VECTOR,
        one=np.int32([1]),
    ),
}
COMPOSITE = {"name": "test.gap", "composite_attributes": b"\0\0\1\0\0\x24\1", "version": 1}

CASES = [
    *(
        make_case("IF", [make_input(np.array([b])), *PAIR], FLOAT, then_subgraph=SUM, else_subgraph=PRODUCT)
        for b in (True, False)
    ),
    make_case(
        "IF", [make_input(np.ones(2, bool)), *PAIR], FLOAT, then_subgraph=SUM, else_subgraph=SUM, rejected="one bool"
    ),
    *(
        make_case(
            "WHILE", [make_input(np.int32([i])), make_input(data.floats(3))], [make_output(np.int32), *FLOAT], **LOOP
        )
        for i in (0, 4, 9)
    ),
    *(
        make_case(
            "STABLEHLO_CASE",
            [make_input(np.int32([i])), *PAIR],
            FLOAT,
            branch_subgraphs=[SUM, PRODUCT, DIFFERENCE],
            without=NO_TFLM,
        )
        for i in (-1, 0, 1, 7)
    ),
    make_case("STABLEHLO_COMPOSITE", PAIR, FLOAT, decomposition_subgraph=DIFFERENCE, **COMPOSITE, without=NO_TFLM),
]
