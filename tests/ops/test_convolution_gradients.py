"""Without oneDNN, a job computes some gradients of a convolution as forward convolutions."""

import numpy as np
import pytest

import tf_flowext as flow
from tests.ops.jobs import job_of, normal
from tests.support import assert_close, plain_sgd, stored, variable
from tf_flowext._src import tf_seams
from tf_flowext._src.sharding import traffic


def expected_gradients(x, filters, dy, stride, before):
    """Of NHWC images and `(out, kh, kw, in)` filters, one cell of the kernel at a time."""
    _, height, width, _ = filters.shape
    padded = np.pad(x.astype(np.float64), [(0, 0), (before[0], height), (before[1], width), (0, 0)])
    d_padded, d_filters = np.zeros_like(padded), np.zeros(filters.shape)
    for i, j in np.ndindex(height, width):
        rows = slice(i, i + stride * dy.shape[1], stride)
        columns = slice(j, j + stride * dy.shape[2], stride)
        d_padded[:, rows, columns] += dy @ filters[:, i, j]
        d_filters[:, i, j] = np.einsum("nhwo,nhwi->oi", dy, padded[:, rows, columns])
    return d_padded[:, before[0] :, before[1] :][:, : x.shape[1], : x.shape[2]], d_filters


@pytest.mark.parametrize(
    ("kernel", "padding", "stride", "before", "size", "devices", "left"),
    [
        ((3, 3), "SAME", 1, (1, 1), (5, 7), 2, 0),
        ((2, 4), "SAME_UPPER", 1, (0, 1), (5, 7), 1, 0),
        ((2, 4), "SAME_LOWER", 1, (1, 2), (5, 7), 1, 0),
        ((7, 1), "SAME", 1, (3, 0), (5, 7), 1, 0),
        ((5, 2), "VALID", 1, (0, 0), (1, 6), 1, 0),
        ((3, 3), "VALID", 2, (0, 0), (2, 3), 1, 2),
    ],
)
def test_the_gradients(kernel, padding, stride, before, size, devices, left, monkeypatch):
    monkeypatch.setattr(tf_seams, "uses_onednn", lambda: False)
    flow.config.cpu_device_num(devices)
    x, filters, dy = normal(32, 5, 7, 3), normal(16, *kernel, 3), normal(32, *size, 16)

    def step(upstream):
        images = variable("x", x, distribute=flow.distribute.split(0))
        y = flow.nn.conv2d(images, variable("filters", filters), stride, padding, "NHWC")
        plain_sgd(dy.size).minimize(y * upstream)

    job = job_of(step, dy)
    job(dy)
    d_x, d_filters = expected_gradients(x, filters, dy, stride, before)
    assert_close(x - stored("x"), d_x)
    assert_close(filters - stored("filters"), d_filters)
    assert sum("Backprop" in op.type for op in traffic._evaluated(job.graph)) == left
