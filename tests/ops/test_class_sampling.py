import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.ops.jobs import job_of, normal
from tests.support import assert_close, plain_sgd, stored, variable


def sampler(classes, labels, num_sample, devices):
    flow.config.cpu_device_num(devices)

    def step(label):
        weight = variable("w", normal(classes, 3), distribute=flow.distribute.split(0))
        results = flow.distributed_partial_fc_sample(weight, label, num_sample, seed=1)
        plain_sgd().minimize(flow.math.reduce_sum(results[2]))
        return results

    job = job_of(step, labels)
    return lambda: [y.numpy() for y in job(labels).get()]


def test_each_device_lists_its_labels_first():
    mapped, sampled, _ = sampler(8, np.int32([6, 1, 4, 1]), 6, devices=2)()
    assert mapped.tolist() == [4, 0, 3, 0]
    assert sampled[[0, 3, 4]].tolist() == [1, 4, 6]
    assert set(sampled[1:3]) < {0, 2, 3} and sampled[5] in (5, 7)


@pytest.mark.quick("native-3", "tensorflow-4")
@pytest.mark.parametrize("devices", [1, 3, 4])
def test_uneven_sizes_and_ignored_labels(devices, implementation):
    labels, weight = np.int64([100, -1, 0, 51, 51, 26]), normal(101, 3)
    job = sampler(101, labels, 22, devices)
    mapped, sampled, rows = job()
    assert mapped.dtype == sampled.dtype == np.int64
    assert len(set(sampled)) == 22
    np.testing.assert_array_equal(np.where(mapped < 0, mapped, sampled[mapped]), labels)
    np.testing.assert_array_equal(rows, weight[sampled])
    assert_close(stored("w"), weight - np.isin(np.arange(101), sampled)[:, None])
    assert set(job()[1]) != set(sampled)


@pytest.mark.parametrize(("labels", "message"), [([0, 1, 2, 7], "distinct"), ([0, 8, 0, 0], "8")])
def test_too_many_labels_on_a_device_or_one_out_of_range(labels, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"partial_fc_sample: .*{message}"):
        sampler(8, np.int32(labels), 4, devices=2)()


@pytest.mark.parametrize(("count", "message"), [(9, "at most the 8 classes"), (1, "the 2 devices")])
def test_a_sample_that_cannot_be_drawn(count, message):
    with pytest.raises(ValueError, match=message):
        sampler(8, np.int32([0, 0]), count, devices=2)()
