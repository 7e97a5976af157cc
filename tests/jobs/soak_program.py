"""Repeats some work, and prints as JSON what the process holds at even intervals.

`test_soak.py` runs it in a process of its own, whose memory no other test has touched.
"""

import ctypes
import gc
import json
import sys

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

import tf_flowext as flow

tp = flow.typing
BATCH, CLASSES, SAMPLES = 8, 5000, 10
Images = tp.Numpy.Placeholder((BATCH, 2, 8, 8))


def define(seen):
    """A job that trains and one that predicts, with each native kernel, a reader and a watcher."""
    labels = tf.data.Dataset.range(CLASSES).repeat().batch(BATCH, drop_remainder=True)

    def embed(images):
        x = flow.layers.conv2d(images, 4, 3, padding="SAME", name="conv")
        x = flow.nn.relu(flow.layers.batch_normalization(x, axis=1, name="norm"))
        x = flow.ops.causal_softmax(flow.math.fused_scale_tril(x, scale=2.0))
        x = flow.nn.dropout(flow.reshape(x, (BATCH, -1)), 0.1)
        return flow.layers.dense(x, 64, name="embed")

    @flow.global_function("train")
    def train(images: Images) -> tp.Numpy:
        x, y = embed(images), flow.data.dataset_reader(labels)
        flow.watch_diff(x, lambda gradient: seen.__setitem__("gradient", gradient))
        loss = flow.layers.partial_fc(x, y, CLASSES, sample_rate=0.02, name="head")
        logits = flow.combined_margin_loss(flow.math.tanh(x), y % 64, m2=0.5)
        loss += flow.nn.sparse_softmax_cross_entropy_with_logits(y % 64, logits)
        flow.optimizer.Adam(1e-3).minimize(loss)
        return loss

    @flow.global_function()
    def predict(images: Images, rows: tp.ListNumpy.Placeholder((100, 2))):
        return embed(images), flow.math.reduce_sum(rows)

    def step(rng):
        images = rng.normal(size=(BATCH, 2, 8, 8))
        assert np.isfinite(train(images)).all()
        predict(images, [np.ones((rng.integers(1, 100), 2))]).async_get(lambda _: None)

    return step


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("unused", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def held():
    """Bytes in use show a leak that resident memory, which the allocator's moods move, would hide."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    info = mallinfo()
    with open("/proc/self/status") as file:
        status = dict(line.split(":", 1) for line in file)
    return {
        "heap": info.mapped + info.in_use,
        "resident": int(status["VmRSS"].split()[0]) << 10,
        "threads": int(status["Threads"]),
        "objects": len(gc.get_objects()),
        "functions": len(context.context().list_function_names()),
        "gradients": len(ops._gradient_registry.list()),
    }


def main(kind, count):
    rng, samples = np.random.default_rng(0), []
    step = define({}) if kind == "steps" else None
    for done in range(1, count + 1):
        if step:
            step(rng)
        else:
            define({})(rng)
            flow.clear_default_session()
        if done % (count // SAMPLES) == 0:
            samples.append(held())
    print(json.dumps({name: [each[name] for each in samples] for name in samples[0]}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
