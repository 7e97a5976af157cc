"""Runs two local workers. Their servers listen everywhere, so they get a network of their own."""

import contextlib
import json
import os
import signal
import subprocess
import sys

PORTS = (23451, 23452)


def run_isolated(isolated, module, folder, *arguments, timeout=300):
    """Runs a module that takes `folder` first, and must succeed, in a new network namespace."""
    command = [*isolated, sys.executable, "-m", module, str(folder), *arguments]
    return run_with_children(command, folder, timeout)


def run_with_children(command, folder, timeout):
    """Runs a command that must succeed, ends what it started, and gives the log in `folder`."""
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with (folder / "log").open("w") as log:
        program = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            program.wait(timeout)
    finally:
        # The group holds the program and the workers that it started, and nothing else.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(program.pid, signal.SIGKILL)
    assert program.wait() == 0, (folder / "log").read_text()
    return (folder / "log").read_text()


def start(index, *arguments):
    """Starts Python as one of the two workers. Call it only in a program that is isolated."""
    cluster = {"worker": [f"localhost:{port}" for port in PORTS]}
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
    return subprocess.Popen([sys.executable, *arguments], env=os.environ | {"TF_CONFIG": config})


def finish(*arguments):
    """Runs both workers, and exits at the first failure. The test then ends the other."""
    workers = [start(index, *arguments) for index in range(len(PORTS))]
    if any(os.wait()[1] for _ in workers):
        sys.exit("a worker has failed")
