"""Resources need several nodes, so each case calls a subgraph."""

import numpy as np

from refkern.formats.tflite.builder import make_input, make_output
from tests.support import make_case
from tests.support.tflite_graphs import build_graph

VECTOR = np.float32, (2,)
HANDLE = "VAR_HANDLE", "", "v", {"shared_name": "total"}
START = build_graph("", [HANDLE, ("ASSIGN_VARIABLE", "v first", "")], "", first=np.float32([10, 20]))
NODE_SPECS = [HANDLE, ("READ_VARIABLE", "v", "old"), ("ADD", "old x", "y"), ("ASSIGN_VARIABLE", "v y", "")]
ACCUMULATE = build_graph(
    "x", [("CALL_ONCE", "", "", {"init_subgraph": START}), *NODE_SPECS], "y", x=VECTOR, old=VECTOR, y=VECTOR
)
TABLE = "HASHTABLE", "", "t", {"table_id": 3, "key_dtype": 5, "value_dtype": 4}
LOOK_UP = build_graph(
    "",
    [TABLE, ("HASHTABLE_IMPORT", "t k v", ""), ("HASHTABLE_FIND", "t queries no", "y"), ("HASHTABLE_SIZE", "t", "n")],
    "y n",
    k=np.array([b"one", b"", b"one", b"\xff\0"], object),
    v=np.int64([1, 2, 3, 4]),
    queries=np.array([b"\xff\0", b"two", b"one", b""], object),
    no=np.int64([-1]),
    y=(np.int64, (4,)),
    n=(np.int64, (1,)),
)
UNSET = build_graph("x", NODE_SPECS, "y", x=VECTOR, old=VECTOR, y=VECTOR)


def make_subgraph_case(graph, operands, results, **options):
    return make_case(
        "IF", [make_input(np.array([True])), *operands], results, then_subgraph=graph, else_subgraph=graph, **options
    )


CASES = [
    make_subgraph_case(
        ACCUMULATE,
        [make_input(np.float32([1, 2]))],
        [make_output(np.float32)],
        without={"tflm": "it needs an arena for them"},
    ),
    make_subgraph_case(
        LOOK_UP, [], [make_output(np.int64), make_output(np.int64)], without={"tflm": "it has no hash tables"}
    ),
    make_subgraph_case(
        UNSET,
        [make_input(np.float32([1, 2]))],
        [make_output(np.float32)],
        rejected="nothing has been stored in variable 'total'",
    ),
]
