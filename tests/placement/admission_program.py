"""Calls servers that it starts itself, from loopback addresses, in its own network namespace."""

import errno
import fcntl
import ipaddress
import os
import random
import socket
import struct
import sys
from pathlib import Path
from unittest import mock

import pytest

from tf_flowext._src.base import admission, socket_filters

PORT = 2230
LISTED_SIX, UNLISTED_SIX = "fd00::1:2", "fd00::2:2"


def add_ipv6_addresses():
    """Gives the loopback interface two more, unless this kernel has no IPv6."""
    if not admission._has_ipv6():
        return False
    with socket.socket(socket.AF_INET6) as link:
        for address in (LISTED_SIX, UNLISTED_SIX):
            packed = ipaddress.ip_address(address).packed
            request = struct.pack("16sIi", packed, 128, socket.if_nametoindex("lo"))
            fcntl.ioctl(link, 0x8916, request)  # SIOCSIFADDR
    return True


def connects(source, port=PORT, to=None, seconds=0.05):
    """Whether a call from `source` is answered. On the loopback interface, that is immediate."""
    is_six = ":" in source
    with socket.socket(socket.AF_INET6 if is_six else socket.AF_INET) as caller:
        caller.settimeout(seconds)
        caller.bind((source, 0))
        try:
            caller.connect((to or ("::1" if is_six else "127.0.0.1"), port))
        except TimeoutError:
            return False
    return True


def server(port=PORT):
    """A listener such as gRPC makes."""
    has_six = admission._has_ipv6()
    return socket.create_server(
        ("", port),
        family=socket.AF_INET6 if has_six else socket.AF_INET,
        dualstack_ipv6=has_six,
        reuse_port=os.environ.get("TF_GRPC_REUSE_PORT") == "true",
    )


def listed_alone():
    expected = {"127.0.0.1": True, "127.0.0.2": True, "127.0.0.3": False, "127.0.0.4": True}
    expected |= {"127.8.0.255": True, "127.8.1.0": False}
    if add_ipv6_addresses():
        expected |= {"::1": True, LISTED_SIX: True, UNLISTED_SIX: False}
    peers = ["127.0.0.2:7", "::ffff:127.0.0.4", "127.8.0.0/24", f"[{LISTED_SIX}]:7"]
    with admission.only_from("test", f"localhost:{PORT}", peers):
        listener = server()
        # The server's own socket has no filter yet. Without steering, half of these would reach it.
        assert not any(connects("127.0.0.3", seconds=0.01) for _ in range(20))
        assert {source: connects(source) for source in expected} == expected
    assert {source: connects(source) for source in expected} == expected
    assert connects("127.0.0.3", to="127.0.0.3")
    assert "TF_GRPC_REUSE_PORT" not in os.environ

    with pytest.raises(OSError, match="in use"), admission.only_from("test", f"a:{PORT}", []):
        pytest.fail("a second server must not share the port")
    listener.close()


def without_ipv6():
    switch = Path("/proc/sys/net/ipv6/conf/lo/disable_ipv6")
    if switch.exists():
        switch.write_text("1")
    assert not admission._has_ipv6()
    listed_alone()


def random_networks():
    rng = random.Random(0)
    networks = [
        ipaddress.ip_network((127 << 24 | rng.getrandbits(24), rng.randint(14, 32)), strict=False)
        for _ in range(300)
    ]
    with admission.only_from("test", f"a:{PORT}", map(str, networks)):
        listener = server()
    for network in networks[:15]:
        for source in (network[0] - 1, network[0], network[-1], network[-1] + 1):
            assert connects(str(source), seconds=0.02) == any(source in x for x in networks)
    listener.close()


def failing_block():
    with pytest.raises(KeyError), admission.only_from("test", f"a:{PORT}", []):
        listener = server()
        raise KeyError
    assert connects("127.0.0.1") and not connects("127.0.0.3")
    listener.close()
    with pytest.raises(RuntimeError, match="no server"), admission.only_from("t", f"a:{PORT}", []):
        pass


def nothing_to_enforce_it():
    refusal = OSError(errno.ENOPROTOOPT, "Protocol not available")
    for system in (
        mock.patch.object(sys, "platform", "darwin"),
        mock.patch.object(socket_filters, "_attach"),
        mock.patch.object(socket_filters, "divert_others"),
        mock.patch.object(socket_filters, "_attach", side_effect=refusal),
    ):
        with system:
            with (
                pytest.raises(OSError, match=r"cannot keep other hosts away.*ALLOW=any"),
                admission.only_from("test", f"a:{PORT}", ["127.0.0.2"]),
            ):
                pytest.fail("the server must not start")
            with (
                mock.patch.dict(os.environ, TF_FLOWEXT_ALLOW="127.0.0.2,any"),
                admission.only_from("test", f"a:{PORT}", []),
            ):
                listener = server()
            assert connects("127.0.0.3")
            listener.close()


def plain_sockets():
    for scenario in (listed_alone, random_networks, failing_block, nothing_to_enforce_it):
        scenario()
    without_ipv6()


if __name__ == "__main__":
    plain_sockets()
