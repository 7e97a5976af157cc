"""Linux's classic BPF socket filters, which choose packets by their source address."""

import ctypes
import ipaddress
import socket
import struct
from collections.abc import Collection

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
# An opcode, the instructions to skip if a test holds and if it fails, and an operand.
_Instruction = tuple[int, int, int, int]

_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51
_LOAD_BYTE, _LOAD_WORD, _AND, _COPY_TO_X = 0x30, 0x20, 0x54, 0x07
_JUMP, _IF_EQUAL, _IF_EQUAL_TO_X, _RETURN = 0x05, 0x15, 0x1D, 0x06
# SKF_NET_OFF: offsets from here count from the start of the IP header.
_IP_HEADER = 2**32 - 0x100000
# For each version of IP, the offsets of the source and of the destination.
_OFFSETS = {4: (12, 16), 6: (8, 24)}
_ALL_BITS = 2**32 - 1


def admit_only(listener: socket.socket, networks: Collection[Network]) -> None:
    """Has the kernel drop each packet that comes neither from `networks` nor from this host."""
    _attach(listener, _SO_ATTACH_FILTER, _program(networks, verdict=_ALL_BITS))


def divert_others(gate: socket.socket, networks: Collection[Network]) -> None:
    """Lets the next socket that shares the port of `gate` get only what `admit_only` would admit.

    The rest is steered to `gate`, which must be the first listener of its `SO_REUSEPORT` group.
    """
    _attach(gate, _SO_ATTACH_REUSEPORT_CBPF, _program(networks, verdict=1))


def drop_all(listener: socket.socket) -> None:
    """Has the kernel drop every packet for `listener`."""
    _attach(listener, _SO_ATTACH_FILTER, [(_RETURN, 0, 0, 0)])


def _program(networks: Collection[Network], verdict: int) -> list[_Instruction]:
    """Returns `verdict` for an admitted packet, and 0 for any other."""
    # A dual-stack socket sees an IPv4 peer's packets with their IPv4 header.
    four, six = (_for_version(version, networks, verdict) for version in (4, 6))
    is_four = [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_AND, 0, 0, 0xF0), (_IF_EQUAL, 1, 0, 0x40)]
    return [*is_four, (_JUMP, 0, 0, len(four)), *four, *six]


def _for_version(version: int, networks: Collection[Network], verdict: int) -> list[_Instruction]:
    source, destination = (_IP_HEADER + offset for offset in _OFFSETS[version])
    starts = range(0, 4 if version == 4 else 16, 4)

    # A host that calls one of its own addresses does so from that address.
    is_own: list[_Instruction] = []
    for at in starts:
        is_own += [(_LOAD_WORD, 0, 0, destination + at), (_COPY_TO_X, 0, 0, 0)]
        is_own += [(_LOAD_WORD, 0, 0, source + at), (_IF_EQUAL_TO_X, 0, 0, 0)]
    program = _if_all(is_own, verdict)
    for network in (each for each in networks if each.version == version):
        is_inside: list[_Instruction] = []
        for at in starts:
            (mask,) = struct.unpack_from(">I", network.netmask.packed, at)
            (word,) = struct.unpack_from(">I", network.network_address.packed, at)
            is_inside.append((_LOAD_WORD, 0, 0, source + at))
            is_inside += [(_AND, 0, 0, mask)] * (mask != _ALL_BITS)
            is_inside.append((_IF_EQUAL, 0, 0, word))
        program += _if_all(is_inside, verdict)
    return [*program, (_RETURN, 0, 0, 0)]


def _if_all(tests: list[_Instruction], verdict: int) -> list[_Instruction]:
    """Returns `verdict` if every comparison in `tests` holds, and else goes on."""
    linked = [
        (code, 0, len(tests) - index if code in (_IF_EQUAL, _IF_EQUAL_TO_X) else 0, operand)
        for index, (code, _, _, operand) in enumerate(tests)
    ]
    return [*linked, (_RETURN, 0, 0, verdict)]


def _attach(target: socket.socket, option: int, program: list[_Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    # A longer program is refused by the kernel, rather than by `struct`.
    described = struct.pack("HP", min(len(program), 0xFFFF), ctypes.addressof(code))
    target.setsockopt(socket.SOL_SOCKET, option, described)
