"""Who may reach a server. `test_machines.py` tries TensorFlow's own servers too."""

import socket
import subprocess
import sys
from unittest import mock

import pytest

import tf_flowext as flow
from tests.placement import admission_program
from tests.placement.test_machines import isolated  # noqa: F401
from tf_flowext._src.base import admission


def test_only_listed_addresses_connect(isolated):  # noqa: F811
    command = [*isolated, sys.executable, "-m", admission_program.__name__]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("entry", ["10.0.0.256", "10.0.0.0/33", "10.1", "*", "a/b", "[::1", "1:2"])
def test_a_malformed_peer_is_refused(entry):
    with pytest.raises(ValueError, match=r"op: expected a host's name.*got"):
        admission.resolved("op", [entry], 0)


def test_a_name_gives_all_its_addresses_once_it_resolves():
    found = [(0, 0, 0, "", ("10.0.0.7", 0)), (0, 0, 0, "", ("fe80::7%eth0", 0, 0, 2))]
    with mock.patch.object(socket, "getaddrinfo", side_effect=[socket.gaierror(), found]):
        networks = admission.resolved("op", ["late:2222"], 60)
    assert [*map(str, networks)] == ["10.0.0.7/32", "127.0.0.1/32", "fe80::7/128"]
    with (
        mock.patch.object(socket, "getaddrinfo", side_effect=socket.gaierror()),
        pytest.raises(ValueError, match="cannot find the address of 'never'"),
    ):
        admission.resolved("op", ["never"], 0)


def test_allow_must_be_text():
    with pytest.raises(TypeError, match=r"allow must be a string.*got \[7\]"):
        flow.env.init(allow=[7])
