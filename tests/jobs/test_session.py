"""When jobs are traced, what they keep, and their configuration."""

import concurrent.futures
import copy

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.support import run_python, stored, variable

tp = flow.typing
One = tp.Numpy.Placeholder((1,))


def job_of(body):
    @flow.global_function()
    def job(x: One):
        return body(x)

    return job


def counting_job():
    @flow.global_function()
    def count() -> tp.Numpy:
        total = variable("total", [0])
        flow.assign(total, total + 1)
        return total

    return count


def test_the_first_call_traces_every_job_once_in_order():
    traced = []

    @flow.global_function()
    def never_called() -> None:
        traced.append("never called")
        variable("w", [5.0])

    @flow.global_function()
    def called() -> None:
        traced.append("called")

    assert not traced
    called(), called()
    assert traced == ["never called", "called"]
    assert stored("w") == 5


def test_a_later_job_replaces_one_of_its_name():
    for name in ("old", "new"):
        job_of(lambda x, name=name: variable(name, [0.0]))
    assert list(flow.get_all_variables()) == ["new"]


def test_a_job_can_be_defined_after_the_first_call():
    first = counting_job()
    first()
    assert counting_job()() == 1


def test_a_broken_job_spoils_only_itself(caplog):
    @flow.global_function()
    def broken() -> None:
        variable("left over", [0.0])
        raise KeyError("oops")

    assert counting_job()() == 0
    assert "job 'broken' cannot be built" in caplog.text
    with pytest.raises(KeyError, match="oops"):
        broken()
    assert list(flow.get_all_variables()) == ["total"]


def test_clearing_drops_jobs_and_variables(mode):
    old = counting_job()
    old()
    flow.clear_default_session()
    assert not flow.get_all_variables()
    assert flow.eager_execution_enabled() == (mode == "eager")
    with pytest.raises(RuntimeError, match="'count' was dropped by clear_default_session"):
        old()
    assert counting_job()() == 0


def test_steps_from_several_threads_are_whole():
    job = counting_job()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda _: job().item(), range(40)))
    flow.sync_default_session()
    assert sorted(seen) == list(range(40))


def test_eagerly_the_function_runs_at_each_call_and_blobs_have_values():
    flow.enable_eager_execution()
    seen = []

    @flow.global_function()
    def job(x: One) -> tp.Numpy:
        seen.append((x + 1).numpy().item())
        return -x if x.numpy() < 0 else x

    assert (job([-3]), job([2])) == (3, 2)
    assert seen == [-2, 3]


def test_a_leaked_blob_names_both_jobs(mode):
    leaked = []

    @flow.global_function()
    def source(x: One) -> None:
        leaked.append(x)

    source([1])
    for use in (lambda x: x + leaked[0], lambda x: leaked[0], lambda x: tf.abs(leaked[0])):
        with pytest.raises(RuntimeError, match=r"job 'source'.* has leaked into job 'job'"):
            job_of(use)([1])
    with pytest.raises(RuntimeError, match="used after its job was traced"):
        leaked[0] + 1


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda x: x.numpy(), RuntimeError, "no value while the job is traced"),
        (lambda x: x if x else -x, TypeError, "cannot steer Python's control flow"),
        (lambda x: counting_job()(), RuntimeError, "cannot be called inside another job"),
        (lambda x: flow.clear_default_session(), RuntimeError, "call this outside jobs"),
        (lambda x: flow.get_all_variables(), RuntimeError, "call this outside jobs"),
        (lambda x: flow.enable_eager_execution(), RuntimeError, "call this outside jobs"),
    ],
)
def test_what_a_job_may_not_do(body, error, message):
    with pytest.raises(error, match=message):
        job_of(body)([1])


def test_tensorflow_s_control_flow_works_on_blobs(mode):
    @flow.global_function()
    def job(x: One) -> tp.Numpy:
        return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.identity(x * 2), lambda: tf.abs(x))

    assert (job([3]), job([-3])) == (6, 3)
    assert mode == "eager" or "StatelessIf" in {op.type for op in job.graph.get_operations()}


@pytest.mark.parametrize("op", ["assign", "minimize", "add_loss", "watch", "watch_diff"])
def test_what_acts_at_every_call_is_refused_in_a_branch(op):
    act = {
        "assign": lambda w: flow.assign(w, w),
        "minimize": flow.optimizer.SGD(1).minimize,
        "add_loss": flow.losses.add_loss,
        "watch": flow.watch,
        "watch_diff": flow.watch_diff,
    }[op]

    def body(x):
        w = variable("w", [1.0])
        tf.cond(tf.reduce_sum(x) > 0, lambda: act(w), lambda: None)

    with pytest.raises(ValueError, match=f"{op}: .* cannot be inside tf.cond"):
        job_of(body)([-1])


def test_a_module_is_created_once_for_each_job(mode):
    made = []

    def create():
        made.append(object())
        return made[-1]

    def body(x):
        module = flow.find_or_create_module("m", create)
        assert flow.find_or_create_module("m", create, reuse=True) is module is made[0]
        with pytest.raises(ValueError, match="already asked for 'm'"):
            flow.find_or_create_module("m", create)

    job = job_of(body)
    job([1]), job([1])
    assert len(made) == 1


def test_a_job_keeps_a_copy_of_its_config():
    config = flow.function_config()
    config.default_data_type(flow.float64)
    config.default_initializer_conf({"constant_conf": {"value": 3}})

    @flow.global_function(function_config=config)
    def job() -> tp.Numpy:
        return flow.get_variable("w", (1,), dtype=None)

    config.default_data_type(flow.float16)
    config.default_initializer_conf(flow.ones_initializer())
    np.testing.assert_array_equal(job(), np.float64([3]), strict=True)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_config_is_independent(duplicate):
    config = flow.FunctionConfig()
    config.train.primary_lr(1)
    other = duplicate(config)
    config.train.primary_lr(2)
    assert other.options.train == {"primary_lr": 1}


@pytest.mark.thorough
def test_session_settings_reach_tensorflow():
    flow.config.enable_tensor_float_32_compute(False)
    try:
        assert not tf.config.experimental.tensor_float_32_execution_enabled()
    finally:
        flow.config.enable_tensor_float_32_compute()
    assert tf.config.experimental.tensor_float_32_execution_enabled()

    run_python(
        "import tensorflow as tf, tf_flowext as flow\n"
        "flow.config.compute_thread_pool_size(3)\n"
        "assert tf.config.threading.get_intra_op_parallelism_threads() == 3"
    )
    tf.zeros(1)
    with pytest.raises(RuntimeError, match="TensorFlow has started, so it is too late for 99"):
        flow.config.compute_thread_pool_size(99)


def test_tuning_switches_do_nothing():
    config = flow.FunctionConfig()
    config.enable_inplace(False)
    config.cudnn_buf_limit_mbyte(1024)
    config.static_mem_alloc_policy_white_list.add("any")
    assert config.options == flow.FunctionConfig().options


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda c: c.use_xla_jitt(), AttributeError, "did you mean 'use_xla_jit'"),
        (lambda c: c.train.primary_rl(1), AttributeError, "did you mean 'primary_lr'"),
        (lambda c: setattr(c, "use_xla_jit", True), AttributeError, r"use_xla_jit\(True\)"),
        (lambda c: c.default_data_type("text"), TypeError, "numeric type"),
        (lambda c: c.default_logical_view("mirrored"), TypeError, "got 'mirrored'"),
        (lambda c: c.default_placement_scope("gpu"), TypeError, "got 'gpu'"),
        (lambda c: c.default_initializer_conf(0.5), TypeError, "an initializer, got 0.5"),
        (lambda c: c.default_initializer_conf({"zeros": {}}), ValueError, "one of constant_conf"),
        (lambda c: c.train.model_update_conf("adam"), TypeError, "takes a dict"),
        (lambda c: c.train.num_gradient_accumulation_steps(0), ValueError, "at least 1"),
        (lambda c: c.indexed_slices_optimizer_conf({}), ValueError, "'include_op_names'"),
        (
            lambda c: c.indexed_slices_optimizer_conf({"include_op_names": {"op_name": "w"}}),
            TypeError,
            "must list variables' names, got 'w'",
        ),
        (
            lambda c: c.indexed_slices_optimizer_conf({"include_op_names": {"op_name": [1]}}),
            TypeError,
            "must list variables' names",
        ),
    ],
)
def test_bad_options(use, error, message):
    with pytest.raises(error, match=message):
        use(flow.FunctionConfig())
