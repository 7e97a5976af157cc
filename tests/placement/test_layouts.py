"""Placements, layouts and views, as a program writes them."""

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.support import assert_close, placeholder, plain_sgd, stored, variable
from tf_flowext._src.storage import store

tp, split = flow.typing, flow.distribute.split
X = np.arange(35, dtype=np.float32).reshape(7, 5)


def run(body, devices=1, config=None):
    flow.clear_default_session()
    flow.config.cpu_device_num(devices)

    @flow.global_function(function_config=config)
    def job(x: placeholder(X)) -> tp.Numpy:
        return body(x)

    return job(X)


@pytest.mark.parametrize("is_filled_in_pieces", [False, True])
@pytest.mark.parametrize(
    "first", [flow.truncated_normal_initializer(), flow.xavier_uniform_initializer()]
)
def test_a_seed_gives_one_value_on_any_devices(monkeypatch, first, is_filled_in_pieces):
    def made(devices, hierarchy, layout):
        def body(_):
            with flow.scope.placement("cpu", f"0:0-{devices - 1}", hierarchy):
                return flow.get_variable(
                    "w", (9, 7, 4), initializer=first, random_seed=3, parallel_distribution=layout
                )

        return run(body)

    expected = made(1, None, None)
    if is_filled_in_pieces:
        monkeypatch.setattr(store, "_ELEMENTS_AT_ONCE", 60)
    for where in [(2, None, ["S(0)"]), (3, None, ["S(1)"]), (4, (2, 2), ["S(2)", "S(1)"])]:
        np.testing.assert_array_equal(made(*where), expected)


def test_the_first_ranks_get_the_longer_parts():
    run(lambda _: variable("w", X, distribute=split(0)), devices=3)
    shards = flow.get_all_variables()["w"].shards
    for index, (shard, part) in enumerate(zip(shards, np.array_split(X, 3), strict=True)):
        np.testing.assert_array_equal(shard, part)
        assert shard.device.endswith(f"CPU:{index}")


@pytest.mark.parametrize("axis", [0, 1, None])
def test_batch_axis_says_how_an_input_is_split(axis):
    flow.config.cpu_device_num(2)

    @flow.global_function()
    def job(x: tp.Numpy.Placeholder(X.shape, batch_axis=axis)) -> tp.Numpy:
        assert x.split_axis == (flow.INVALID_SPLIT_AXIS if axis is None else axis)
        return x

    np.testing.assert_array_equal(job(X), X)


def test_in_the_mirrored_view_each_device_reduces_alone():
    def body(x):
        assert (
            flow.scope.consistent_view_enabled() and flow.distribute.consistent_strategy_enabled()
        )
        with flow.scope.mirrored_view():
            assert (
                flow.scope.mirrored_view_enabled() and flow.distribute.mirrored_strategy_enabled()
            )
            local = flow.cast_to_current_logical_view(x)
            assert local.shape == (4, 5)
            sums = flow.math.reduce_sum(local, 0, keepdims=True)
        with flow.scope.consistent_view():
            return flow.cast_to_current_logical_view(sums)

    assert_close(run(body, devices=2), [X[:4].sum(0), X[4:].sum(0)])


@pytest.mark.parametrize("cut", [1, 3, 5])
def test_mirrored_training_adds_the_devices_means(mode, cut):
    flow.config.cpu_device_num(2)
    config = flow.FunctionConfig()
    config.default_logical_view(flow.distribute.mirrored_strategy())

    @flow.global_function("train", config)
    def train(x: tp.ListNumpy.Placeholder((5, 5))) -> None:
        plain_sgd().minimize(flow.math.reduce_sum(x * variable("w", X[0]), 1))

    train([X[:cut], X[cut:6]])
    assert_close(stored("w"), X[0] - X[:cut].mean(0) - X[cut:6].mean(0))


def test_so_it_does_for_an_uneven_fixed_batch():
    flow.config.cpu_device_num(2)

    @flow.global_function("train")
    def train(x: placeholder(X)) -> None:
        with flow.scope.mirrored_view():
            plain_sgd().minimize(x * variable("w", X[0]))

    train(X)
    assert_close(stored("w"), X[0] - (X[:4].mean(0) + X[4:].mean(0)) / 5)


def test_a_batch_too_short_to_split_is_not_duplicated_in_silence(caplog):
    assert_close(run(lambda x: x + 0, devices=8), X)
    assert "too short for 8 devices" in caplog.text
    config = flow.FunctionConfig()
    config.default_logical_view(flow.scope.mirrored_view())
    with pytest.raises(ValueError, match=r"too short for 8 devices.*batch_axis=None"):
        run(lambda x: x + 0, devices=8, config=config)


def test_assembling_a_large_weight_is_not_silent(caplog):
    def body(_):
        with flow.scope.placement("cpu", "0:0-1"):
            first = flow.ones_initializer()
            table = flow.get_variable("w", (2**16, 64), initializer=first, distribute=split(0))
            inside = flow.gather(table, [5])
        assert "is assembled" not in caplog.text
        return inside + flow.gather(table, [5])

    assert_close(run(body), np.full((1, 64), 2))
    assert "shape (65536, 64) that is split over cpu 0:0, cpu 0:1 is assembled" in caplog.text


def test_a_head_that_an_earlier_job_confined_says_so(caplog):
    def job_on(devices):
        def job(x: placeholder(X)) -> tp.Numpy:
            with flow.scope.placement("cpu", devices):
                return flow.layers.partial_fc(x, range(7), 10)

        return flow.global_function()(job)(X)

    assert_close(job_on("0:0"), job_on("0:0-1"))
    assert "runs on cpu 0:0, not on cpu 0:0, cpu 0:1" in caplog.text


@pytest.mark.parametrize("scope", [flow.fixed_placement, flow.device_prior_placement])
def test_without_a_gpu_its_placements_run_on_the_cpu_with_one_warning(caplog, scope):
    def body(x):
        flow.config.gpu_device_num(2)
        with scope("gpu", "0:0-1"), flow.distribute.consistent_strategy():
            return flow.parallel_cast(x, distribute=flow.distribute.auto()) + 1

    if tf.config.list_physical_devices("GPU"):
        pytest.skip("this host has a GPU")
    assert_close(run(body), X + 1)
    assert caplog.text.count("sees no GPU") == 1


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        (("tpu", "0:0"), "device_tag must be one of.*'tpu'"),
        (("cpu", "0"), "machine:device.*got '0'"),
        (("cpu", "0:0,1"), "got '0:0,1'"),
        (("cpu", "0:3-1"), "got '0:3-1'"),
        (("cpu", []), r"got \[\]"),
        (("cpu", ["0:0-1", "0:1"]), "names a device twice"),
        (("cpu", "0:0-3", (3, 2)), r"hierarchy \(3, 2\) does not hold 4"),
        (("cpu", "0:9999"), r"no cpu 0:9999.*cpu_device_num\(10000\)"),
        (("gpu", "0:99"), r"no gpu 0:99.*gpu_device_num\(100\)"),
        (("cpu", "1:0"), "no machine 1"),
    ],
)
def test_a_bad_placement_is_named(arguments, complaint):
    def body(x):
        with flow.scope.placement(*arguments):
            return x + 1

    with pytest.raises(ValueError, match=complaint):
        run(body)


@pytest.mark.parametrize(
    "body, complaint",
    [
        (lambda x: variable("w", X[:2], distribute=split(0)), "too short for 3 devices"),
        (lambda x: flow.parallel_cast(x, distribute=split(2)), r"split axis must be in \[-2, 2\)"),
        (lambda x: flow.hierarchical_parallel_cast(x, ["B", "B"]), "needs 1 layouts"),
        (lambda x: variable("w", X, parallel_distribution=["P"]), "not a partial sum"),
    ],
)
def test_an_impossible_split_is_named(body, complaint):
    with pytest.raises(ValueError, match=complaint):
        run(body, devices=3)


def test_only_a_layout_is_a_valid_distribute():
    flow.distribute.assert_is_valid_distribute(split(1))
    with pytest.raises(TypeError, match="got 1"):
        flow.distribute.assert_is_valid_distribute(1)
