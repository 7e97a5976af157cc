"""Machine 0 of the cluster tests. It starts its own workers, in its own network namespace."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.placement import admission_program
from tests.support import assert_close, placeholder, stored

ADDRESSES = [f"127.0.0.1:{port}" for port in (2220, 2221, 2222)]
CLASSES, FEATURES = 200_001, 256
RNG = np.random.default_rng(0)
X, LABELS = RNG.standard_normal((3, 8, 5), np.float32), RNG.integers(CLASSES, size=(3, 8))


def tf_config(kind, index):
    cluster = {"chief": ADDRESSES[:1], "worker": ADDRESSES[1:]}
    return json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})


@contextlib.contextmanager
def processes(*commands):
    started = [
        subprocess.Popen([sys.executable, "-m", *command], env=os.environ | more)
        for command, more in commands
    ]
    try:
        yield started
    finally:
        for process in started:
            process.kill()
            process.wait()


def worker(index, *flags):
    return ["tf_flowext", "worker", f"--machine={index}", f"--port={2220 + index}", *flags], {}


def megabytes(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def make_job(where, classes=CLASSES):
    flow.clear_default_session()

    @flow.global_function("train")
    def train(x: placeholder(X[0]), labels: placeholder(LABELS[0])) -> flow.typing.Numpy:
        with flow.scope.placement("cpu", where):
            first = flow.random_normal_initializer()
            x = flow.matmul(
                x, flow.get_variable("w", (5, FEATURES), initializer=first, random_seed=1)
            )
            loss = flow.layers.partial_fc(x, labels, classes, seed=2)
        flow.optimizer.SGD(0.1).minimize(loss)
        return loss

    return train


def too_large_to_send():
    with flow.scope.placement("cpu", "1:0"):
        huge = flow.zeros((2**15, 2**14))
    with flow.scope.placement("cpu", "0:0"):
        return flow.math.reduce_sum(huge)


def trained(job):
    return [job(x, labels) for x, labels in zip(X, LABELS, strict=True)]


def train_then_kill():
    allowed = ["--allow", "127.0.0.2", admission_program.LISTED_SIX]
    has_ipv6 = admission_program.add_ipv6_addresses()
    with processes(worker(1), worker(2, *allowed)) as workers:
        flow.env.machine([{"addr": "127.0.0.1"}, *ADDRESSES[1:]])
        flow.env.ctrl_port(2220)
        flow.env.timeout(200)
        assert flow.env.init(allow="127.0.0.3") and not flow.env.init()
        admitted = {"127.0.0.1": [2220, 2221, 2222], "127.0.0.2": [2222], "127.0.0.3": [2220]}
        if has_ipv6:
            admitted |= {admission_program.LISTED_SIX: [2222], admission_program.UNLISTED_SIX: []}
        for source, ports in admitted.items():
            assert [p for p in (2220, 2221, 2222) if admission_program.connects(source, p)] == ports
        assert (flow.current_machine_id(), flow.distributed.get_world_size()) == (0, 3)
        with pytest.raises(RuntimeError, match="too late"):
            flow.env.ctrl_port(1234)

        # A small head first, so that the baseline includes TensorFlow's own needs.
        make_job(["1:0", "2:0"], classes=50)(X[0], LABELS[0] % 50)
        pids = [os.getpid(), *(process.pid for process in workers)]
        before = [megabytes(pid, "VmRSS") for pid in pids]
        job = make_job(["1:0", "2:0"])
        losses = trained(job)
        growth = [megabytes(pid, "VmHWM") - old for pid, old in zip(pids, before, strict=True)]
        share = CLASSES * FEATURES * 4 / 2**20  # Half of the centers, and half of their momentum.
        print(f"peak growth in MB: {growth}; a worker's share is {share:.0f}")
        assert growth[0] < 0.25 * share and all(0.9 < each / share < 1.5 for each in growth[1:])
        results = [*losses, stored("w"), stored("PartialFC-weight")]

        losses = trained(make_job("0:0"))
        expected = [*losses, stored("w"), stored("PartialFC-weight")]
        for actual, wanted in zip(results, expected, strict=True):
            assert_close(actual, wanted)

        job = make_job(["0:0", "1:0", "2:0"], classes=50)
        with pytest.raises(Exception, match="partial_fc: labels"):
            job(X[0], LABELS[0])
        assert np.isfinite(job(X[0], LABELS[0] % 50)).all()
        with pytest.raises(RuntimeError, match="cannot be called inside another job"):
            flow.global_function()(lambda: job(X[0], LABELS[0]))()
        with pytest.raises(ValueError, match=r"send 2,147,483,648 bytes from cpu 1:0 to cpu 0:0"):
            flow.global_function()(too_large_to_send)()

        workers[1].kill()
        for call in (lambda: job(X[0], LABELS[0] % 50), lambda: stored("w")):
            with pytest.raises(
                flow.env.MachineError, match=r"machine 2 \(127.0.0.1:2222\) is gone"
            ):
                call()


def checkpoint():
    with processes(worker(1)) as workers, tempfile.TemporaryDirectory() as folder:
        flow.env.machine(ADDRESSES[:2])
        flow.env.timeout(200)
        flow.env.init()
        make_job(["1:0"], classes=50)(X[0], LABELS[0] % 50)
        flow.checkpoint.save(f"{folder}/small")

        # One shard, on the other machine, that no message could hold.
        rows, width = 2**19 + 3, 1024
        flow.clear_default_session()

        @flow.global_function()
        def ends() -> flow.typing.Numpy:
            with flow.scope.placement("cpu", "1:0"):
                table = flow.get_variable("t", (rows, width), initializer=flow.ones_initializer())
                return flow.gather(table, tf.constant([0, rows - 1]))

        np.testing.assert_array_equal(ends(), 1)
        pids = [os.getpid(), workers[0].pid]
        before = [megabytes(pid, "VmRSS") for pid in pids]
        numbered = np.broadcast_to(np.arange(rows, dtype=np.float32)[:, None], (rows, width))
        flow.load_variables({"t": numbered})
        flow.checkpoint.save(f"{folder}/large")
        flow.load_variables({"t": np.broadcast_to(np.float32(0), (rows, width))})
        assert not ends().any()
        flow.load_variables(flow.checkpoint.get(f"{folder}/large"))
        np.testing.assert_array_equal(ends(), numbered[[0, -1]])
        growth = [megabytes(pid, "VmHWM") - old for pid, old in zip(pids, before, strict=True)]
        print(f"peak growth in MB: {growth}")
        assert max(growth) < 300
        assert np.array_equal(stored("t"), numbered)

        flow.env.timeout(3)
        workers[0].send_signal(signal.SIGSTOP)
        with pytest.raises(flow.env.MachineError, match="did not answer"):
            flow.checkpoint.save(f"{folder}/stalled")
        assert sorted(os.listdir(folder)) == ["large", "small"]


def stop():
    commands = [(["tf_flowext", "worker"], {"TF_CONFIG": tf_config("worker", i)}) for i in (0, 1)]
    with processes(*commands) as workers:
        os.environ["TF_CONFIG"] = tf_config("chief", 0)
        flow.env.timeout(200)
        flow.env.init()
        job = make_job(["1:0", "2:0"], classes=50)
        job(X[0], LABELS[0] % 50)
        flow.env.timeout(3)
        workers[0].send_signal(signal.SIGSTOP)
        with pytest.raises(
            flow.env.MachineError, match=r"machine 1 .*2221.* did not answer in 3 s"
        ):
            job(X[0], LABELS[0] % 50)


def until_killed():
    flow.env.machine(ADDRESSES[:2])
    flow.env.timeout(200)
    job = make_job(["1:0"])
    while True:
        job(X[0], LABELS[0])
        print("stepped", flush=True)


def killed_program():
    share = 2 * CLASSES * FEATURES * 4 / 2**20
    command = [sys.executable, "-m", "tests.placement.cluster_program", "until_killed"]
    with processes(worker(1)) as (server,):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as program:
            try:
                assert program.stdout.readline() == b"stepped\n"
                # A program that is only suspended keeps its shards.
                program.send_signal(signal.SIGSTOP)
                time.sleep(5)
                held = megabytes(server.pid, "VmRSS")
                program.send_signal(signal.SIGCONT)
                assert [program.stdout.readline() for _ in range(4)] == [b"stepped\n"] * 4
            finally:
                program.kill()
        time.sleep(2)  # Less than a new program takes to import TensorFlow.
        flow.env.machine(ADDRESSES[:2])
        flow.env.timeout(200)
        assert np.isfinite(make_job(["1:0"], classes=50)(X[0], LABELS[0] % 50)).all()
        print(f"the worker held {held:.0f} MB, and then {megabytes(server.pid, 'VmRSS'):.0f}")
        assert megabytes(server.pid, "VmRSS") < held - 0.8 * share
        assert not admission_program.connects("127.0.0.3", 2221)


def exit_beside_a_stopped_worker():
    """The test's own process ends the worker, after this one has exited."""
    process = subprocess.Popen(
        [sys.executable, "-m", *worker(1)[0]], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    flow.env.machine(ADDRESSES[:2])
    flow.env.timeout(200)
    make_job(["0:0", "1:0"], classes=50)(X[0], LABELS[0] % 50)
    flow.env.timeout(3)
    process.send_signal(signal.SIGSTOP)


def one_script_on_each_machine(machine="0"):
    def main():
        flow.env.machine(ADDRESSES[:2])
        flow.env.timeout(200)
        flow.env.init(machine_id=int(machine))
        assert machine == "0"

        @flow.global_function()
        def doubled(x: placeholder(X[0])) -> flow.typing.Numpy:
            return 2 * x

        assert_close(doubled(X[0]), 2 * X[0])
        assert list(doubled.explain().devices) == ["cpu 0:0", "cpu 1:0"]

    if machine == "both":
        module = ["tests.placement.cluster_program", "one_script_on_each_machine"]
        with processes(([*module, "0"], {}), ([*module, "1"], {})) as both:
            assert [process.wait(250) for process in both] == [0, 0]
    else:
        main()


def missing_and_mistaken():
    flow.env.machine(ADDRESSES[:2])
    flow.env.timeout(1)
    with pytest.raises(flow.env.MachineError, match=r"machine 1 .* did not answer.*--port 2221"):
        flow.env.init()
    with processes((["tf_flowext", "worker", "--machine=2", "--port=2221"], {})):
        flow.env.timeout(200)
        with pytest.raises(flow.env.MachineError, match=r"machine 1 .* started as another machine"):
            flow.env.init()


def one_machine_opens_no_socket():
    def sockets():
        with os.scandir("/proc/self/fd") as entries:
            return {link for link in map(os.readlink, entries) if link.startswith("socket")}

    before = sockets()
    flow.env.machine("127.0.0.1")
    flow.env.ctrl_port(2220)
    assert flow.env.init()
    make_job("0:0", classes=50)(X[0], LABELS[0] % 50)
    assert sockets() == before


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
