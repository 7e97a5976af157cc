"""`tf-flowext worker`."""

import argparse
import contextlib
import threading

from tf_flowext._src.cli.errors import CommandError
from tf_flowext._src.native import library
from tf_flowext._src.sharding import cluster, machines


def run(options: argparse.Namespace) -> None:
    """Serves until it is stopped."""
    try:
        own = _own_machine(options.machine, options.port)
        _server = machines.serve(own)
    except (ValueError, OSError) as error:
        raise CommandError(error) from error
    if failure := library.failure():
        print(f"warning: jobs that use the native kernels will fail here, because {failure}")
    print(f"{own} is serving, on every interface and without authentication", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        threading.Event().wait()


def _own_machine(index: int | None, port: int | None) -> machines.Machine:
    if index is not None and port is not None:
        if port > 65535:
            raise ValueError(f"--port must be at most 65535, got {port}")
        return machines.Machine(index, f"localhost:{port}", ("worker", index))
    settings = cluster.with_tf_config()
    if (index, port) != (None, None) or settings.resolver is None:
        raise ValueError("a worker needs both --machine and --port, or else TF_CONFIG")
    found, own = settings.resolve()
    if not own:
        raise ValueError(f"TF_CONFIG makes this {found[0]}, which runs the program itself")
    return found[own]
