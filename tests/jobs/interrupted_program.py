"""Prints a line whenever it is ready for Ctrl-C, which `test_interrupts.py` then sends."""

import concurrent.futures
import contextlib
import signal
import threading
import time

import numpy as np
import tensorflow as tf

import tf_flowext as flow
from tests.support import plain_sgd, stored, variable

tp = flow.typing
LOOPS = 40


def ask():
    print("interrupt me", flush=True)


def ask_and_wait():
    ask()
    for _ in range(6000):
        time.sleep(0.01)


@contextlib.contextmanager
def interrupted():
    try:
        yield
    except KeyboardInterrupt:
        return
    raise AssertionError("the interrupt did not surface")


def in_another_thread(function):
    """It would wait for ever on a lock that the interrupt had left held."""
    return concurrent.futures.ThreadPoolExecutor(1).submit(function).result(60)


def training_job(while_tracing=None, watcher=None):
    """A step takes one from each element of `a` and adds one to each of `b`, and returns `-a`."""

    @flow.global_function("train")
    def train() -> tp.Numpy:
        a, b = (variable(name, np.zeros((300, 300), "f")) for name in "ab")
        if while_tracing:
            while_tracing.pop()()
        if watcher:
            flow.watch(a, lambda _: watcher and watcher.pop()())
        plain_sgd().minimize(flow.math.reduce_sum(a - b))
        return -flow.math.reduce_max(a)

    return train


def assert_whole_steps(job, expected=None):
    steps = in_another_thread(job).item()
    assert expected in (None, steps), steps
    assert (stored("a") == -steps - 1).all() and (stored("b") == steps + 1).all()
    assert stored("System-Train-TrainStep-train") == steps + 1


def while_tracing_another_job():
    job = training_job(while_tracing=[ask_and_wait])
    other = flow.global_function()(lambda: tf.constant(1))
    with interrupted():
        other()
    assert {"a", "b"} <= flow.get_all_variables().keys()
    assert other().get() == 1
    assert_whole_steps(job, 0)


def in_a_watcher():
    job = training_job(watcher=[ask_and_wait])
    with interrupted():
        job()
    assert_whole_steps(job, 1)


def while_waiting_for_another_thread():
    tracing, release = threading.Event(), threading.Event()
    job = training_job(while_tracing=[lambda: (tracing.set(), release.wait(60))])
    first = concurrent.futures.ThreadPoolExecutor(1).submit(job)
    tracing.wait(60)
    with interrupted():
        ask()
        job()
    release.set()
    assert first.result(60) == 0
    assert_whole_steps(job, 1)


def anywhere_in_a_loop():
    job = training_job()
    job()
    for _ in range(LOOPS):
        with interrupted():
            ask()
            for _ in range(10**5):
                job()
        assert_whole_steps(job)


SCENES = [
    while_tracing_another_job,
    in_a_watcher,
    while_waiting_for_another_thread,
    anywhere_in_a_loop,
]

if __name__ == "__main__":
    # A program that a shell started in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for scene in SCENES:
        scene()
        flow.clear_default_session()
        print(scene.__name__, flush=True)
