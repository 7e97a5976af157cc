"""`gen_tensor_buffer` and `tensor_buffer_to_list_of_tensors`."""

import numpy as np
import pytest

import tf_flowext as flow

SHAPES, VALUES = [(2, 1), (1, 2), (1, 2), (2, 1)], [0.0, 1.0, 2.0, 3.0]


def listed(*arguments):
    @flow.global_function()
    def job():
        buffer = flow.gen_tensor_buffer((2, 2), SHAPES, VALUES, flow.int32)
        blobs = flow.tensor_buffer_to_list_of_tensors(buffer, *arguments)
        assert [blob.shape for blob in blobs] == [
            arguments[0]
        ] * 4 or flow.eager_execution_enabled()
        return blobs

    return [result.tolist() for result in job().get()]


def test_each_item_keeps_its_shape_or_is_reshaped(mode):
    expected = [np.full(*pair).tolist() for pair in zip(SHAPES, VALUES, strict=True)]
    assert listed((9, 9), flow.int32, True) == expected
    assert listed((2,), flow.int32) == [[value] * 2 for value in VALUES]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((1, 1), flow.int32, True), r"at most the 1 elements of \(1, 1\), got shape \(2, 1\)"),
        (((3,), flow.int32), r"must have the 3 elements of \(3,\)"),
        (((2,), flow.float), "the items are int32"),
    ],
)
def test_an_item_that_does_not_fit_is_named(arguments, message):
    with pytest.raises(Exception, match=message):
        listed(*arguments)


def test_the_lists_must_fill_the_buffer():
    with pytest.raises(ValueError, match=r"shape \(3,\) needs 3 shapes of one rank"):
        flow.gen_tensor_buffer((3,), SHAPES, VALUES)
