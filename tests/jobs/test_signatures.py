"""What a job takes, and what it gives."""

import collections
import typing
from typing import Annotated

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.support import placeholder, stored, variable

tp = flow.typing
X = np.arange(6, dtype=np.float32).reshape(2, 3)
Matrix = placeholder(X)
Pair = collections.namedtuple("Pair", "first second")


def returning(annotation, nest=lambda x: x):
    @flow.global_function()
    def job(x: Matrix) -> annotation:
        return nest(x)

    return job


def assert_same(actual, expected):
    """Equal in nesting, container types and values."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_defaults_declare_nested_inputs(mode):
    @flow.global_function()
    def job(
        x=flow.FixedTensorDef((2, 3)),
        rest=(flow.FixedTensorDef((3,), flow.int32), [flow.MirroredTensorDef((4,))]),
    ):
        steps, (extra,) = rest
        return x + flow.cast(steps, flow.float), [steps, {"extra": extra}]

    total, (steps, named) = job(X, ([1, 2, 3], [[np.ones(2)]])).get()
    assert_same(total.numpy(), X + np.float32([1, 2, 3]))
    assert_same(steps.ndarray(), np.int32([1, 2, 3]))
    assert_same(named["extra"].numpy_list(), [np.ones(2, np.float32)])
    assert named["extra"].is_dynamic and not total.is_dynamic


def test_annotations_declare_nested_inputs(mode):
    @flow.global_function()
    def job(pair: typing.Tuple[Matrix, Matrix], scale: tp.Numpy.Placeholder((1,))) -> tp.Numpy:  # noqa: UP006
        return (pair[0] - pair[1]) * scale

    assert_same(job((X, 3 * X), [2]), -4 * X)
    assert_same(job(scale=tf.constant([1.0]), pair=[X, 0 * X]), X)


def test_postponed_annotations_see_local_names():
    size = 3

    @flow.global_function()
    def job(x: "tp.Numpy.Placeholder((size,))") -> "tp.Numpy":
        return x * size

    assert_same(job([1, 2, 3]), np.float32([3, 6, 9]))


@pytest.mark.parametrize(
    ("annotation", "nest", "expected"),
    [
        (None, lambda x: None, None),
        (tp.Numpy, lambda x: x, X),
        (tp.Numpy, tf.reduce_sum, np.array(15, np.float32)),
        (tp.ListNumpy, lambda x: x, [X]),
        (tuple[tp.Numpy, tp.ListNumpy], lambda x: (x, -x), (X, [-X])),
        (tuple[tp.Numpy, ...], lambda x: Pair(x, -x), Pair(X, -X)),
        (typing.List[tp.Numpy], lambda x: [x, -x], [X, -X]),  # noqa: UP006
        (dict[str, list[tp.Numpy]], lambda x: {"b": [x], "a": []}, {"b": [X], "a": []}),
        (tp.Bundle[tp.Numpy], lambda x: {"a": (x, [-x])}, {"a": (X, [-X])}),
        (tp.Bundle[tp.ListNumpy], lambda x: (x, {1: -x}), ([X], {1: [-X]})),
    ],
)
def test_result_annotations(mode, annotation, nest, expected):
    assert_same(returning(annotation, nest)(X), expected)


def test_a_callback_result():
    received = []
    returning(tp.Callback[tuple[tp.Numpy, tp.Numpy]], lambda x: (x, -x))(X)(received.append)
    assert_same(received, [(X, -X)])


def test_a_future_delivers_once():
    @flow.global_function()
    def job(x=flow.FixedTensorDef((2, 3))):
        return {"x": x}

    first, second, received = job(X), job(-X), []
    with pytest.raises(TypeError, match="callback must be callable, got 3"):
        second.async_get(3)
    second.async_get(received.append)
    assert_same([first.get()["x"].numpy(), received[0]["x"].numpy()], [X, -X])
    for future in (first, second):
        with pytest.raises(RuntimeError, match="already been taken"):
            future.get()


def test_a_local_blob_acts_as_its_array():
    @flow.global_function()
    def job(x=flow.FixedTensorDef((2, 3))):
        return x, flow.math.reduce_sum(x), tf.reduce_max(x)

    x, total, largest = job(X).get()
    assert (x.shape, x.mean(), len(x), float(total), int(largest)) == ((2, 3), 2.5, 2, 15, 5)
    assert f"{total:.1f} {largest:.2f}" == "15.0 5.00"
    assert_same([1 - x * 2, np.sqrt(x), x[1], *x.ndarray_list()], [1 - X * 2, np.sqrt(X), X[1], X])
    assert_same(job(x).get()[0].numpy(), X)


def test_arrays_are_copied_both_ways(mode):
    @flow.global_function()
    def job(x: tp.Numpy.Placeholder((64,))) -> tuple[tp.Numpy, tp.Numpy]:
        kept = variable("kept", np.zeros(64, np.float32))
        flow.assign(kept, x)
        return x, kept

    given = np.ones(64, np.float32)
    for array in (given, *job(given), *job(given), stored("kept")):
        array[:] = 7
    assert_same(stored("kept"), np.ones(64, np.float32))


def test_each_dtype_passes_through():
    named = [flow.float16, flow.bfloat16, flow.float32, flow.float64, flow.int8, flow.uint8]
    assert set(flow.dtypes()) == {*named, flow.int32, flow.int64}
    assert (flow.float, flow.double, flow.char) == (tf.float32, tf.float64, tf.int8)

    @flow.global_function()
    def job(xs=[flow.FixedTensorDef((2,), each) for each in flow.dtypes()]) -> list[tp.Numpy]:  # noqa: B006
        return xs

    kinds = map(flow.convert_oneflow_dtype_to_numpy_dtype, flow.dtypes())
    assert_same(job([np.array([1.0, 100])] * 8), [np.array([1, 100], kind) for kind in kinds])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            (np.ones(3), [[1]]),
            ValueError,
            r"job 'job': x must have the declared shape \(2,\), got \(3,\)",
        ),
        (([1, 2.5], [[1]]), ValueError, "x is declared as int8, which cannot hold 2.5"),
        (([1, 300], [[1]]), ValueError, "cannot hold 300"),
        (([1, np.nan], [[1]]), ValueError, "cannot hold nan"),
        ((["a", "b"], [[1]]), TypeError, "x must be an array of numbers"),
        ((None, [[1]]), TypeError, "array of numbers, got None"),
        (([1, [2]], [[1]]), ValueError, "x must be an array"),
        (([1, 2], np.ones(1)), ValueError, "y must be a list with an array for each of 1 devices"),
        (([1, 2], [np.ones(5)]), ValueError, r"at most its 4 elements, got \(5,\)"),
        (([1, 2], [np.ones((1, 1))]), ValueError, "must have the rank"),
        (([1, 2],), TypeError, r"takes 2 arguments \(x, y\), got 1"),
    ],
)
def test_bad_inputs(arguments, error, message):
    @flow.global_function()
    def job(x: tp.Numpy.Placeholder((2,), flow.int8), y: tp.ListNumpy.Placeholder((4,))):
        return x, y

    with pytest.raises(error, match=message):
        job(*arguments)


@pytest.mark.parametrize(
    ("annotation", "nest", "message"),
    [
        (None, lambda x: x, "annotated to return None"),
        (np.ndarray, lambda x: x, "annotate a result with flow.typing.Numpy"),
        (tp.Numpy, lambda x: None, "must be a blob or a tf.Tensor, got None"),
        (tuple[tp.Numpy], lambda x: [x], "is annotated with tuple"),
        (tuple[tp.Numpy], lambda x: (x, x), "is annotated with tuple"),
        (dict[str, tp.Numpy], lambda x: x, "is annotated with dict"),
    ],
)
def test_results_must_fit_their_annotation(annotation, nest, message):
    with pytest.raises(TypeError, match=message):
        returning(annotation, nest)(X)


@pytest.mark.parametrize(
    ("define", "error", "message"),
    [
        (lambda: flow.global_function()(lambda x: x), TypeError, "declare the parameter `x` as"),
        (lambda: flow.global_function()(lambda *x: x), TypeError, r"the parameter `\*x`"),
        (lambda: flow.global_function(lambda: None), TypeError, "with parentheses"),
        (lambda: flow.global_function("test"), ValueError, "'train', 'predict', got 'test'"),
        (lambda: flow.global_function("train", {}), TypeError, "must be a FunctionConfig"),
        (lambda: tp.Numpy.Placeholder((None, 3)), TypeError, "must be an integer, got None"),
        (lambda: tp.Numpy.Placeholder((-1, 3)), ValueError, "at least 1, got -1"),
        (lambda: tp.Numpy.Placeholder((3,), tf.string), TypeError, "numeric type"),
        (lambda: flow.FixedTensorDef((3,), batch_axis=1), ValueError, "batch_axis"),
    ],
)
def test_bad_declarations(define, error, message):
    with pytest.raises(error, match=message):
        define()


def test_new_sizes_cause_no_retrace():
    traces = []

    @flow.global_function()
    def job(x: tp.ListNumpy.Placeholder((4, 3))) -> tuple[tp.ListNumpy, tp.ListNumpy]:
        y = flow.transpose(x * 2, [1, 0])
        traces.append((x.shape, y.shape, y.is_dynamic))
        return y, flow.math.reduce_sum(y, axis=[0])

    for shape in [(4, 3), (1, 2), (2, 6), (0, 3)]:
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        assert_same(job([x]), ([2 * x.T], [2 * x.sum(1)]))
    assert traces == [((4, 3), (3, 4), True)]


def test_a_dynamic_result_needs_list_numpy():
    @flow.global_function()
    def job(x: tp.ListNumpy.Placeholder((4,))) -> tp.Numpy:
        return x + 1

    with pytest.raises(TypeError, match="is dynamic, so annotate it with ListNumpy"):
        job([np.ones(2)])


def test_a_shape_is_a_size():
    shapes = []
    returning(None, lambda x: shapes.append(x.shape if isinstance(x, flow.Blob) else None))(X)
    assert shapes == [(2, 3)] and isinstance(shapes[0][1:], flow.Size)
    assert (shapes[0].numel(), shapes[0].index(3), shapes[0].rank) == (6, 1, 2)


def test_annotated_spells_inputs_and_results_for_type_checkers():
    vector = Annotated[flow.Blob, "a note", flow.typing.Numpy.Placeholder((2,), flow.int32)]
    array = Annotated[flow.Blob, flow.typing.Numpy]

    @flow.global_function()
    def job(x: vector, pair: tuple[vector, vector]) -> tuple[array, array]:
        return x + pair[0], x * pair[1]

    results = job([1, 2], ([3, 4], [5, 6]))
    assert [(y.dtype, y.tolist()) for y in results] == [(np.int32, [4, 6]), (np.int32, [5, 12])]
    with pytest.raises(TypeError, match="declare the parameter"):

        @flow.global_function()
        def undeclared(x: Annotated[flow.Blob, "a note"]):
            return x
