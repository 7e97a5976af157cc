"""Python code that a step waits for cannot wait for the session."""

import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow


def inner_job():
    @flow.global_function()
    def inner() -> flow.typing.Numpy:
        return flow.get_variable("v", (1,), initializer=flow.ones_initializer())

    return inner


@pytest.mark.parametrize("wrap", [tf.py_function, tf.numpy_function])
@pytest.mark.parametrize("reads_variables", [False, True])
def test_a_py_function_in_a_job_cannot_use_the_session(wrap, reads_variables):
    inner = inner_job()
    action = (lambda: flow.get_all_variables()["v"].numpy()) if reads_variables else lambda: inner()

    @flow.global_function()
    def outer(x: flow.typing.Numpy.Placeholder(())) -> flow.typing.Numpy:
        y = tf.cond(tf.greater(x, 0), lambda: wrap(action, [], tf.float32), lambda: tf.zeros([1]))
        return tf.ensure_shape(y, [1])

    with pytest.raises(tf.errors.OpError, match="job 'outer' waits for this py_function"):
        outer(1)
    assert outer(0).tolist() == [0] and inner().tolist() == [1]


def generated(job):
    spec = tf.TensorSpec([1], tf.float32)
    return tf.data.Dataset.from_generator(lambda: (job() for _ in range(3)), output_signature=spec)


def test_a_readers_generator_cannot_call_a_job():
    dataset = generated(inner_job())

    @flow.global_function()
    def outer() -> flow.typing.Numpy:
        return flow.data.dataset_reader(dataset)

    with pytest.raises(tf.errors.OpError, match="job 'outer' waits for this"):
        outer()


def test_a_callback_that_no_step_waits_for_takes_its_turn():
    dataset = generated(inner_job())

    @flow.global_function()
    def other() -> flow.typing.Numpy:
        return tf.ensure_shape(tf.numpy_function(lambda: np.float32(2), [], tf.float32), [])

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        others = pool.submit(lambda: [other().item() for _ in range(3)])
        assert [x.numpy().item() for x in dataset] == [1, 1, 1]
    assert others.result() == [2, 2, 2]
