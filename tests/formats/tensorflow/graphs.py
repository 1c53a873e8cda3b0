"""Small graphs with control flow, each a function from the placeholders x and flag to its result."""

import contextlib
import functools

import numpy as np
import tensorflow as tf

v1, raw = tf.compat.v1, tf.raw_ops
X = np.arange(-5, 7, dtype=np.float32).reshape(4, 3) / 4
FLOATS = {"element_dtype": tf.float32}


def build_branches(x, flag):
    """Nested, and with a branch that returns nothing but a constant."""
    inner = lambda: tf.cond(tf.reduce_sum(x) > 0, lambda: x * 2, lambda: tf.ones([4, 3]))  # noqa: E731
    return tf.cond(flag, inner, lambda: tf.constant(X + 7))


def build_nested_loops(x, flag):
    """The inner loop runs 0 to 3 times, with a branch inside and a loop variable that ignores its previous value."""

    def run_outer_body(i, total, last):
        def inner(j, y):
            return j + 1, tf.cond(flag, lambda: y + x, lambda: y * 2)

        return i + 1, tf.while_loop(lambda j, y: j < i, inner, (0, total))[1] + last, tf.constant(3.0)

    return tf.while_loop(lambda i, *_: i < 4, run_outer_body, (0, x, 1.0))[1]


def build_loop_in_branch(x, flag):
    return tf.cond(flag, lambda: tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y + x), (0, x))[1], lambda: -x)


def build_scan(x, flag):
    return tf.scan(lambda total, row: total * 2 + row, x)


def build_growing_array(x, flag):
    array = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[3])
    array = tf.while_loop(lambda i, a: i < 3, lambda i, a: (i + 1, a.write(i, x[i])), (0, array))[1]
    return array.stack() * tf.cast(array.size(), tf.float32)


def build_cases(x, flag):
    return tf.switch_case(tf.cast(flag, tf.int32) * 9, [lambda: x + 1, lambda: x + 2, lambda: x + 3])


def build_calls(x, flag):
    return tf.function(lambda y: tf.math.top_k(y, 2).indices + tf.split(tf.cast(y, tf.int32), 3, 1)[2])(x)


def build_side_effects(x, flag):
    """Side effects make TensorFlow emit the stateful variants of If, While, Case and the call."""

    def assert_and_increment(y):
        with tf.control_dependencies([raw.Assert(condition=tf.size(y) > 0, data=[y]), raw.PrintV2(input="", end="")]):
            return y + 1

    y = tf.cond(flag, lambda: assert_and_increment(x), lambda: x)
    y = tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, assert_and_increment(y)), (0, y))[1]
    return tf.function(assert_and_increment)(
        tf.switch_case(tf.cast(flag, tf.int32), [lambda: assert_and_increment(y), lambda: y])
    )


def build_lists(x, flag):
    items = raw.EmptyTensorList(element_shape=[3], max_num_elements=-1, **FLOATS)
    items = raw.TensorListPushBack(input_handle=items, tensor=x[0])
    items = raw.TensorListScatterIntoExistingList(input_handle=items, tensor=x[1:], indices=[4, 1, 3])
    items, last = raw.TensorListPopBack(input_handle=items, element_shape=[3], **FLOATS)
    gathered = raw.TensorListGather(input_handle=items, indices=[3, 1, 0], element_shape=[3], **FLOATS)
    return gathered + last * tf.cast(raw.TensorListLength(input_handle=items), tf.float32)


def build_ragged_array(x, flag):
    """Items of 1, 0 and 3 rows, concatenated in another order."""
    parts = tf.TensorArray(tf.float32, 3, infer_shape=False).split(x, [1, 0, 3])
    array = tf.TensorArray(tf.float32, 3, infer_shape=False)
    y = tf.while_loop(lambda i, a: i < 3, lambda i, a: (i + 1, a.write(i, parts.read(2 - i))), (0, array))[1].concat()
    with tf.control_dependencies([y]), tf.control_dependencies([array.close()]):
        return y + 1


def build_resized_lists(x, flag):
    items = raw.TensorListScatter(tensor=x, indices=[3, 0, 2, 1], element_shape=[3])
    items = raw.TensorListResize(input_handle=items, size=3)
    rows, lengths = raw.TensorListConcat(input_handle=items, element_shape=[3], **FLOATS)
    items = raw.TensorListScatterV2(tensor=x[:2], indices=[2, 0], element_shape=[3], num_elements=4)
    items = raw.TensorListResize(input_handle=items, size=5)
    stacked = raw.TensorListStack(input_handle=items, element_shape=[3], **FLOATS)
    return stacked[:, :1] + rows * tf.cast(tf.reduce_sum(lengths), tf.float32)


_V1_AND_V2 = [
    build_branches,
    build_nested_loops,
    build_loop_in_branch,
    build_scan,
    build_growing_array,
    build_cases,
    build_ragged_array,
]
BUILDERS = {f"{build.__name__.removeprefix('build_')}-v1": build for build in _V1_AND_V2}
BUILDERS |= {
    f"{build.__name__.removeprefix('build_')}-v2": build
    for build in [*_V1_AND_V2, build_calls, build_side_effects, build_lists, build_resized_lists]
}


@contextlib.contextmanager
def control_flow_v1():
    v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


@functools.cache
def build_frozen_graph(name):
    with control_flow_v1() if name.endswith("v1") else contextlib.nullcontext(), tf.Graph().as_default() as graph:
        x, flag = v1.placeholder(tf.float32, [4, 3], "x"), v1.placeholder(tf.bool, [], "flag")
        tf.identity(BUILDERS[name](x, flag), "y")
    return graph.as_graph_def().SerializeToString()
