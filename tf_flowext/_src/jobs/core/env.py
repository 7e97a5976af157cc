"""`flow.env`: the machines that jobs run on. It lasts beyond `clear_default_session`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_flowext._src.base import arguments
from tf_flowext._src.jobs.core import session
from tf_flowext._src.sharding import cluster, connection

_ADDRESS = re.compile(r"([\w.-]+|\[[0-9A-Fa-f:.]+\])(?::(\d+))?")


def machine(*val: Any) -> None:
    """Names the machines. The first runs the program, and each other runs `tf-flowext worker`.

    Args:
        *val: For each, `"host"`, `"host:port"` or `{"addr": "host"}`; or one list of those.
    """
    op = "env.machine"
    entries = val[0] if len(val) == 1 and arguments.is_sequence(val[0]) else val
    if not entries:
        raise ValueError(f"{op}: name at least one machine, got {val!r}")
    hosts = [_host_and_port(op, entry) for entry in entries]
    _change(op, hosts=hosts, resolver=None)


def ctrl_port(val: int) -> None:
    """The port of each machine that `machine` gave no port of its own."""
    _change("env.ctrl_port", port=_port("env.ctrl_port", val))


def timeout(seconds: float) -> None:
    """How long a machine may stay silent, at start-up or later, before a call raises. It is 60 s.

    A machine that answers is never timed out, however long its step takes.
    """
    cluster.settings.timeout = arguments.number("env.timeout", "seconds", seconds, "(0, 1e6]")
    if connection.current:
        connection.current.timeout = cluster.settings.timeout


def init(
    cluster_resolver: Any = None, *, machine_id: int | None = None, allow: str | Sequence[str] = ()
) -> bool:
    """Connects to the other machines. With one machine, it does nothing and opens no socket.

    Call it before TensorFlow makes any tensor. On a machine other than the first it does not
    return: the process serves the first machine, and exits when that one has. Only the listed
    machines can connect to this one. Where the system cannot enforce that, it raises.

    Args:
        cluster_resolver: From `tf.distribute.cluster_resolver`. The default is the list given to
            `machine`, or else `TF_CONFIG`.
        machine_id: Which of `machine`'s list this is. The default is the first on this host.
        allow: More names, addresses or networks that may connect. `"any"` trusts the whole network.

    Returns:
        False if it was already connected.
    """
    op = "env.init"
    if connection.current:
        return False
    if cluster_resolver is not None:
        if not isinstance(cluster_resolver, tf.distribute.cluster_resolver.ClusterResolver):
            raise TypeError(f"{op}: expected a ClusterResolver, got {cluster_resolver!r}")
        _change(op, resolver=cluster_resolver)
    if machine_id is not None:
        count = 0 if cluster.settings.resolver else max(len(cluster.settings.hosts), 1)
        if arguments.integer(op, "machine_id", machine_id, 0) >= count:
            raise ValueError(f"{op}: env.machine names {count} machines, so none is {machine_id}")
        _change(op, own=machine_id)
    allowed = tuple(allow) if arguments.is_sequence(allow) else (allow,)
    if not all(isinstance(entry, str) for entry in allowed):
        raise TypeError(f"{op}: allow must be a string or a list of strings, got {allow!r}")
    _change(op, allowed=allowed)
    cluster.settings = cluster.with_tf_config()
    join()
    return True


def join() -> None:
    """Connects to the machines that have been named, if that has not been done."""
    if connection.current or cluster.settings.size() == 1:
        return
    if names := list(session.default().variables):
        raise RuntimeError(
            f"env.init: joining a cluster would invalidate the variable {names[0]!r}; "
            "name the machines before any job runs"
        )
    cluster.join()


def current_machine_id() -> int:
    """This process's machine. Only machine 0 gets past `env.init`."""
    return 0 if connection.current else cluster.with_tf_config().resolve()[1]


def get_world_size() -> int:
    """The number of machines."""
    return cluster.with_tf_config().size()


def _change(op: str, **values: Any) -> None:
    if all(getattr(cluster.settings, name) == value for name, value in values.items()):
        return
    if connection.current:
        raise RuntimeError(
            f"{op}: the machines are already connected, so it is too late for {values}"
        )
    vars(cluster.settings).update(values)


def _host_and_port(op: str, entry: Any) -> tuple[str, int | None]:
    fields = entry if isinstance(entry, Mapping) else {"addr": entry}
    address = fields.get("addr")
    found = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if found is None or fields.keys() - {"addr", "ctrl_port_agent", "data_port_agent"}:
        raise ValueError(f'{op}: write "host", "host:port" or {{"addr": "host"}}, got {entry!r}')
    port = int(found[2]) if found[2] else fields.get("ctrl_port_agent")
    return found[1], None if port is None else _port(op, port)


def _port(op: str, value: Any) -> int:
    if not 0 < arguments.integer(op, "a port", value) < 65536:
        raise ValueError(f"{op}: a port must be from 1 to 65535, got {value}")
    return int(value)
