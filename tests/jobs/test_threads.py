"""Jobs and ops that are called from several threads at once."""

import concurrent.futures
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests import reference
from tests.kernels import causal_reference
from tests.support import assert_close, plain_sgd, stored, value_and_gradients, variable
from tf_flowext._src.native import dispatch

tp = flow.typing
One = tp.Numpy.Placeholder((1,))
THREADS = 4


def together(work):
    """`work(index)` on each of several threads, which start at once and switch often."""
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def run(index):
        barrier.wait(60)
        return work(index)

    sys.setswitchinterval(1e-4)
    try:
        with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(run, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.quick("eager")
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_each_thread_s_ops_give_its_own_results(wrap):
    """The sizes are large enough for the kernels to share their thread pool."""

    def check(index):
        rng = np.random.default_rng(index)
        x, dy = rng.normal(size=(2, 3, 150 + index, 160)).astype("f")
        embeddings, centers = (rng.normal(size=(n, 32)).astype("f") for n in (9, 1500 + index))
        labels = rng.integers(1500, size=9)
        softmax = wrap(lambda: value_and_gradients(flow.ops.causal_softmax, [x], dy))
        loss = lambda a, b: flow.ops.margin_softmax_loss(a, b, labels)
        head = wrap(lambda: value_and_gradients(loss, [embeddings, centers], np.ones(9)))
        expected = (
            *causal_reference.causal_softmax(x, dy),
            *reference.head(embeddings, centers, labels),
        )
        for _ in range(5):
            for actual, wanted in zip([*softmax(), *head()], expected, strict=True):
                assert_close(actual, wanted)
            assert_close(flow.ops.fused_scale_tril(x, index), np.tril(x, index))
            mapped, sampled, _ = flow.ops.partial_fc_sample(centers, labels, 100)
            np.testing.assert_array_equal(sampled.numpy()[mapped], labels)

    together(check)


def test_a_thread_s_choice_of_implementation_is_its_own():
    names, inside = ["native", "tensorflow"] * (THREADS // 2), threading.Barrier(THREADS)

    def choose(index):
        with flow.ops.implementation(names[index]):
            inside.wait(60)
            chosen = dispatch.setting()
            inside.wait(60)
        return chosen

    assert together(choose) == names


def test_readers_never_see_half_a_step(mode):
    traces, watched = [], []

    @flow.global_function("train")
    def train(x: One) -> tp.Numpy:
        traces.append(threading.get_ident())
        a, b = (variable(name, np.zeros(1, "f")) for name in "ab")
        flow.watch_diff(a, lambda gradient: watched.append(gradient.item()))
        plain_sgd().minimize((b - a) * x)
        return x * 2

    @flow.global_function()
    def total() -> tp.Numpy:
        return variable("a", np.zeros(1, "f")) + variable("b", np.zeros(1, "f"))

    def work(index):
        for step in range(10):
            assert train([index * 10 + step]) == 2 * (index * 10 + step)
            assert total() == 0

    together(work)
    assert stored("a") == sum(range(10 * THREADS))
    assert sorted(-x for x in watched) == list(range(10 * THREADS))
    assert len(traces) == (1 if mode == "lazy" else 10 * THREADS)


def test_threads_define_and_trace_jobs_of_their_own():
    def work(index):
        def body(x: One) -> tp.Numpy:
            with flow.scope.namespace(f"thread{index}"):
                total = variable("total", np.zeros(1, "f"))
            flow.assign(total, total + x)
            return total + x

        body.__name__ = f"job{index}"
        job = flow.global_function()(body)
        return [job([index]).item() for _ in range(3)]

    assert together(work) == [[i, 2 * i, 3 * i] for i in range(THREADS)]
    assert {f"thread{i}-total" for i in range(THREADS)} == flow.get_all_variables().keys()


def test_an_op_in_one_thread_stays_out_of_the_job_that_another_is_tracing():
    @flow.global_function()
    def job(x: One) -> tp.Numpy:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            outside = pool.submit(flow.math.square, np.float32([3])).result(60)
        return x + outside.numpy()

    assert job([1]) == 10


def test_clearing_under_running_threads_gives_each_call_its_result_or_an_error():
    @flow.global_function()
    def count() -> tp.Numpy:
        total = variable("total", [0])
        flow.assign(total, total + 1)
        return total

    def work(index):
        seen = []
        with pytest.raises(RuntimeError, match="dropped by clear_default_session"):
            for step in range(10**6):
                seen.append(count().item())
                if (index, step) == (0, 5):
                    flow.clear_default_session()
        return seen

    seen = sorted(x for each in together(work) for x in each)
    assert seen == list(range(len(seen)))
    assert not flow.get_all_variables()
