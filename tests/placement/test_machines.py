"""Several processes. TensorFlow's servers listen everywhere, so each test has its own network."""

import json
import subprocess
import sys

import pytest

import tf_flowext as flow
from tests.workers import run_with_children
from tf_flowext._src.cli.main import main
from tf_flowext._src.sharding import cluster

RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, UP_LOOPBACK_RUNNING = 0x8914, 0x49
with socket.socket() as link:
    fcntl.ioctl(link, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_LOOPBACK_RUNNING))
os.execvp(sys.argv[1], sys.argv[1:])
"""
ISOLATED = ["unshare", "--map-root-user", "--net", sys.executable, "-c", RAISE_LOOPBACK]


@pytest.fixture(scope="module")
def isolated():
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot make a network namespace: {getattr(error, 'stderr', error)}")
    return ISOLATED


@pytest.mark.quick("train_then_kill")
@pytest.mark.parametrize(
    "scenario",
    [
        "train_then_kill",
        "one_machine_opens_no_socket",
        "stop",
        "killed_program",
        "missing_and_mistaken",
        "checkpoint",
        "exit_beside_a_stopped_worker",
        "one_script_on_each_machine both",
    ],
)
def test_cluster(isolated, scenario, tmp_path):
    command = [
        *isolated,
        sys.executable,
        "-m",
        "tests.placement.cluster_program",
        *scenario.split(),
    ]
    run_with_children(command, tmp_path, 400)


@pytest.fixture(autouse=True)
def fresh_settings(monkeypatch):
    monkeypatch.setattr(cluster, "settings", cluster.Settings())
    monkeypatch.delenv("TF_CONFIG", raising=False)


def test_one_machine_is_the_default():
    assert flow.env.init()
    assert (flow.distributed.get_rank(), flow.distributed.get_world_size()) == (0, 1)


@pytest.mark.parametrize("entry", ["a b", "host:0", "host:70000", {"address": "a"}, 7, "a:b"])
def test_a_bad_address_is_refused(entry):
    with pytest.raises(ValueError, match=r"env.machine: .*got"):
        flow.env.machine("first", entry)


@pytest.mark.parametrize(
    "hosts, complaint", [(["a:1", "b"], "b has no port"), (["a:1", "a:1"], "have one address")]
)
def test_an_incomplete_cluster_is_refused(hosts, complaint):
    flow.env.machine(hosts)
    with pytest.raises(ValueError, match=complaint):
        flow.env.init()


def test_tf_config_gives_the_rank_and_joins_nothing_by_itself(monkeypatch):
    config = {"cluster": {"chief": ["a:1"], "worker": ["b:1"]}, "task": {"type": "worker"}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    assert (flow.distributed.get_rank(), flow.distributed.get_world_size()) == (1, 2)
    assert list(flow.global_function()(lambda: None).explain().devices) == ["cpu 0:0"]


def test_a_machine_id_must_exist():
    with pytest.raises(ValueError, match="names 1 machines, so none is 5"):
        flow.env.init(machine_id=5)


def test_more_machines_than_there_are():
    flow.config.machine_num(2)
    with pytest.raises(ValueError, match=r"no machine 1 among 1.*flow.env.machine"):
        flow.global_function()(lambda: None)()


def test_joining_after_variables_exist_is_refused():
    flow.global_function()(
        lambda: flow.get_variable("w", (1,), initializer=flow.ones_initializer())
    )()
    flow.env.machine("a:1", "b:1")
    with pytest.raises(RuntimeError, match="invalidate the variable 'w'"):
        flow.env.init()


@pytest.mark.parametrize(
    "flags, config, complaint",
    [
        ([], None, "needs both --machine and --port"),
        (["--port=1"], None, "needs both"),
        ([], "{oops", "TF_CONFIG is not valid"),
        ([], {"task": {"type": "worker", "index": 0}}, "runs the program itself"),
        ([], {"task": {"type": "worker", "index": 5}}, "not one of"),
    ],
)
def test_a_worker_must_know_who_it_is(monkeypatch, flags, config, complaint):
    if isinstance(config, dict):
        config = json.dumps(config | {"cluster": {"worker": ["a:1", "b:1"]}})
    monkeypatch.setenv("TF_CONFIG", config or "")
    with pytest.raises(SystemExit, match=complaint):
        main(["worker", *flags])
