"""Variable updates in SavedModels and Keras files. TensorFlow's own calls of the same functions give the values."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import refkern
from tests.formats.tensorflow.graphs import control_flow_v1, raw, v1
from tests.formats.tensorflow.runtime import assert_each_op_matches

INITIAL = np.float32([10, 20, 30])
INPUTS = [np.float32([1, 2, 3]), np.float32([-4, 1, 2]), np.float32([2, 2, 5])]


def repeat(count, function):
    def body(index):
        function(index)
        return (index + 1,)

    tf.while_loop(lambda index: index < count, body, (0,))


def assign_in_branch(v, x):
    tf.cond(x[0] > 0, lambda: v.assign(x * 2), lambda: x)
    return x + v


def assign_in_case(v, x):
    tf.switch_case(tf.cast(x[0], tf.int32), [lambda: x, lambda: v.assign_sub(x), lambda: v.assign_add(x)])
    return x + v


def assign_slices(v, x):
    v[:1].assign(x[:1])
    v[2].assign(x[1] + v[2])
    return x + v


def read_between_updates(v, x):
    before = v.read_value()
    v.assign_add(x)
    between = v.read_value()
    v.assign_sub(3 * x)
    return tf.stack([before, between, v])


def update_after_read(v, x):
    y = x + v
    v.assign(y)
    return y


def update_in_nested_control_flow(v, x):
    add = tf.function(lambda index: v[index].assign(v[index] + v[0] + x[index]))
    repeat(2, lambda _: repeat(3, lambda index: tf.cond(x[index] > 1, lambda: add(index), lambda: v.assign_sub(x))))
    return v + 0


def scatter_rows(v, x):
    v.scatter_add(tf.IndexedSlices(x, [2, 0, 2]))
    v.scatter_update(tf.IndexedSlices(x[0], 1))
    repeat(2, lambda index: v.scatter_sub(tf.IndexedSlices([x[:2]], [[index, 2]])))
    v.scatter_max(tf.IndexedSlices(x[2:], [1]))
    return tf.gather(v, [2, 1, 0])


def scatter_tuples(v, x):
    v.scatter_nd_add([[0], [0]], x[:2])
    v.scatter_nd_update([[2]], x[2:])
    return v + 0


def scatter_multiply(v, x):
    v.scatter_mul(tf.IndexedSlices(x, [0, 1, 2]))
    return v + 0


def optimize_after_read(v, x):
    y = v + x
    raw.ResourceApplyGradientDescent(var=v.handle, alpha=0.5, delta=x)
    return y


def optimize_in_loop(v, x):
    repeat(2, lambda _: raw.ResourceApplyGradientDescent(var=v.handle, alpha=0.5, delta=x))
    return v + 0


def update_in_loop_condition(v, x):
    tf.while_loop(lambda index: v.assign_add(x)[0] < 15, lambda index: (index + 1,), (0,), maximum_iterations=3)
    return v + 0


def update_through_alias(v, x):
    raw.AssignVariableOp(resource=tf.identity_n([v.handle])[0], value=x)
    return v + 0


def optimize_unread(v, x):
    raw.ResourceApplyGradientDescent(var=v.handle, alpha=0.5, delta=x)
    return -x


COMPUTED = [
    assign_in_branch,
    assign_in_case,
    assign_slices,
    read_between_updates,
    update_after_read,
    update_in_nested_control_flow,
    scatter_rows,
    scatter_tuples,
    optimize_unread,
]
REFUSED = {
    scatter_multiply: "ResourceScatterMul",
    optimize_after_read: "ResourceApplyGradientDescent",
    optimize_in_loop: "ResourceApplyGradientDescent",
    update_in_loop_condition: "While.*loop condition",
    update_through_alias: "IdentityN",
}


def trace(function, variable):
    return tf.function(lambda x: function(variable, x), [tf.TensorSpec([3], name="x")], autograph=False)


def run_single_output(model, *inputs, **options):
    (output,) = model.run(*inputs, **options).values()
    return output


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A SavedModel with a signature and a variable for each function, and the traced functions."""
    module, directory = tf.Module(), tmp_path_factory.mktemp("saved")
    module.state = {function.__name__: tf.Variable(INITIAL) for function in [*COMPUTED, *REFUSED]}
    functions = {f.__name__: trace(f, module.state[f.__name__]) for f in [*COMPUTED, *REFUSED]}
    functions["overwrite"] = trace(lambda v, x: (v.assign(x), -x)[1], module.state["update_after_read"])
    tf.saved_model.save(module, directory, functions)
    return refkern.load(directory), functions


@pytest.mark.parametrize("name", [function.__name__ for function in COMPUTED])
def test_consecutive_runs_match_tensorflow(saved, name):
    model, function = refkern.load(saved[0], signature=name), saved[1][name]
    expected = [function(x).numpy() for x in INPUTS]
    np.testing.assert_array_equal([run_single_output(model, x) for x in INPUTS], expected, strict=True)
    model.reset()
    np.testing.assert_array_equal(run_single_output(model, INPUTS[0]), expected[0])
    assert assert_each_op_matches(model.clone(), {model.graph.inputs[0]: INPUTS[0]})


def test_signatures_share_variables(saved):
    model, x = saved[0].clone(), INPUTS[0].copy()
    model.run(x, signature="overwrite")
    x[:] = 100
    np.testing.assert_array_equal(run_single_output(model, x, signature="update_after_read"), [101, 102, 103])


@pytest.mark.parametrize("function", REFUSED)
def test_unsupported_update_is_refused_by_name(saved, function):
    with pytest.raises(refkern.RefkernError, match=REFUSED[function]):
        saved[0].run(INPUTS[0], signature=function.__name__)


def save_v1(directory, function, use_resource):
    with control_flow_v1(), tf.Graph().as_default(), v1.Session() as session:
        x, variable = v1.placeholder(tf.float32, [3], "x"), v1.Variable(INITIAL, use_resource=use_resource)
        y = function(variable, x)
        session.run(variable.initializer)
        v1.saved_model.simple_save(session, str(directory / "model"), {"x": x}, {"y": y})
    return refkern.load(directory / "model")


@pytest.mark.parametrize("use_resource", [False, True])
def test_update_in_v1_branch_persists(tmp_path, use_resource):
    def update_or_read(v, x):
        def update():
            with tf.control_dependencies([v1.assign_add(v, x).op]):
                return -x

        return tf.cond(x[0] > 0, update, lambda: x + v)

    model = save_v1(tmp_path, update_or_read, use_resource)
    actual = [run_single_output(model, INPUTS[index]) for index in (1, 0, 1)]
    np.testing.assert_array_equal(actual, [[6, 21, 32], [-1, -2, -3], [7, 23, 35]])


def test_update_through_a_second_handle_is_computed(tmp_path):
    def update_shared(v, x):
        handle = raw.VarHandleOp(dtype=v.dtype, shape=v.shape, shared_name=v.op.get_attr("shared_name"))
        with tf.control_dependencies([raw.AssignAddVariableOp(resource=handle, value=x)]):
            return v.read_value()

    model = save_v1(tmp_path, update_shared, use_resource=True)
    np.testing.assert_array_equal(run_single_output(model, INPUTS[0]), [11, 22, 33])


def test_variable_without_a_saved_value_is_refused(tmp_path):
    model = save_v1(tmp_path, lambda v, x: x + v1.Variable(INITIAL, collections=[]), use_resource=True)
    with pytest.raises(refkern.RefkernError, match="checkpoint does not restore this variable"):
        model.run(INPUTS[0])


def update_unordered(v, x):
    y = x + v
    with tf.control_dependencies([v1.assign_add(v, x)]):
        return -y


def update_in_v1_loop(v, x):
    def body(index, y):
        with tf.control_dependencies([y + v]), tf.control_dependencies([v1.assign_add(v, x)]):
            return index + 1, y + v

    return tf.while_loop(lambda index, y: index < 2, body, (0, x))[1]


@pytest.mark.parametrize("function", [update_unordered, update_in_v1_loop])
@pytest.mark.parametrize("use_resource", [False, True])
def test_ambiguous_v1_update_is_refused(tmp_path, function, use_resource):
    with pytest.raises(refkern.RefkernError, match=r"AssignAdd.*(does not order|accessed again)"):
        save_v1(tmp_path, function, use_resource).run(INPUTS[0])


def test_stateful_keras_layer_keeps_its_state(tmp_path):
    source = keras.Sequential([keras.Input(batch_shape=[1, 3, 1]), keras.layers.SimpleRNN(2, stateful=True)])
    source.set_weights([np.float32([[0.25, -0.125]]), np.float32([[0.9, 0.1], [-0.2, 0.8]]), np.float32([0, 0])])
    source.save(tmp_path / "model.keras")
    model, x = refkern.load(tmp_path / "model.keras"), INPUTS[0].reshape(1, 3, 1)
    expected = [source(x).numpy() for _ in range(2)]
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    np.testing.assert_allclose([run_single_output(model, x) for _ in range(2)], expected, atol=1e-6)
