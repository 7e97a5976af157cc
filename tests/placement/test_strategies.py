import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.support import assert_close, placeholder, plain_sgd, run_python, stored, variable

RNG = np.random.default_rng(0)
X, A, B = (RNG.standard_normal(shape) for shape in [(7, 5), (5, 6), (6, 3)])
THREE = ["CPU:1", "CPU:2", "CPU:3"]


class Counting(tf.distribute.ReductionToOneDevice):
    shapes = ()

    def batch_reduce_implementation(self, op, pairs, *rest, **more):
        self.shapes += tuple(tuple(value.values[0].shape) for value, _ in pairs)
        return super().batch_reduce_implementation(op, pairs, *rest, **more)


def check_training(strategy):
    """The batch's mean is a sum across replicas forward and backward, and so is each gradient."""
    with strategy.scope():

        @flow.global_function("train")
        def train(x: placeholder(X)) -> flow.typing.Numpy:
            hidden = flow.matmul(x, variable("a", A))
            total = flow.math.reduce_sum(hidden, 0, keepdims=True)
            total = flow.parallel_cast(total, distribute=flow.distribute.broadcast())
            y = flow.matmul(flow.math.tanh(hidden * total), variable("b", B))
            plain_sgd(0.5).minimize(y)
            return y

    weights = [tf.Variable(A), tf.Variable(B)]
    for inside in (False, True):
        with tf.GradientTape() as tape:
            hidden = X @ weights[0]
            y = tf.tanh(hidden * tf.reduce_sum(hidden, 0)) @ weights[1]
            loss = tf.reduce_mean(y)
        with strategy.scope() if inside else tf.name_scope("outside"):
            assert_close(train(X), y, tf.float64)
        for name, w, g in zip("ab", weights, tape.gradient(loss, weights), strict=True):
            assert_close(stored(name), w.assign_sub(0.5 * g), tf.float64)
    for shard in flow.get_all_variables()["a"].shards:
        assert_close(shard, weights[0], tf.float64)
    return train, [shard.device[-5:] for shard in flow.get_all_variables()["a"].shards]


def test_one_device_strategy():
    assert check_training(tf.distribute.OneDeviceStrategy("/cpu:2"))[1] == ["CPU:2"]


def test_the_strategy_gives_the_devices_and_makes_the_sums(mode):
    reducer = Counting()
    assert check_training(tf.distribute.MirroredStrategy(THREE, reducer))[1] == THREE
    assert sorted(reducer.shapes[:4]) == [(1, 6), (1, 6), (5, 6), (6, 3)]


def test_default_strategies_of_several_sizes_in_one_process():
    for devices in (THREE, THREE[:2]):
        flow.clear_default_session()
        assert check_training(tf.distribute.MirroredStrategy(devices))[1] == devices


@pytest.mark.thorough
def test_collective_ops():
    """What GPUs get. A process can hold only one strategy that uses them."""
    run_python("""
import tests.conftest
from tests.placement.test_strategies import *
from tf_flowext._src import tf_seams

tf_seams.has_default_reduction = lambda _: False
strategy = tf.distribute.MirroredStrategy(THREE)
job, devices = check_training(strategy)
assert devices == THREE
assert any(op.type.startswith("CollectiveReduce") for op in job.graph.get_operations())
sums = [t.bytes for t in job.explain().transfers if t.target == "all-reduce"]
assert sum(sums) == 3 * (A.nbytes + B.nbytes + 2 * 6 * 8), job.explain()

with strategy.scope():
    @flow.global_function("train")
    def head(x: placeholder(X), labels: placeholder(np.zeros(7, int))) -> flow.typing.Numpy:
        loss = flow.layers.partial_fc(flow.matmul(x, variable("a", A)), labels, 30, 0.9)
        plain_sgd(0.01).minimize(loss)
        return loss

first = head(X, range(7))
with pytest.raises(tf.errors.InvalidArgumentError, match="labels"):
    head(X, [30] * 7)
assert head(X, range(7)).mean() < first.mean()
""")


def test_the_configs_placement_comes_first():
    config = flow.FunctionConfig()
    config.default_placement_scope(flow.scope.placement("cpu", "0:0-1"))
    with tf.distribute.OneDeviceStrategy("/cpu:2").scope():

        @flow.global_function(function_config=config)
        def job(x: placeholder(X)) -> flow.typing.Numpy:
            return x

    assert list(job.explain().devices) == ["cpu 0:0", "cpu 0:1"]


def test_another_strategy_is_refused_by_name():
    strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0"], "CPU:0")
    with strategy.scope(), pytest.raises(NotImplementedError, match="CentralStorageStrategy"):
        flow.global_function()(lambda: None)


def test_a_job_is_not_defined_in_a_replica():
    with pytest.raises(RuntimeError, match=r"inside strategy.run"):
        tf.distribute.OneDeviceStrategy("/cpu:0").run(lambda: flow.global_function()(lambda: None))


def test_a_missing_device_is_named():
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:9"], Counting()).scope():
        job = flow.global_function()(lambda: None)
    with pytest.raises(ValueError, match=r"CPU:9, which does not exist"):
        job()
