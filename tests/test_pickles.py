"""The unpickler's guards."""

import io
import pickle
import struct

import pytest

from tf_flowext._src.base import pickles


def load(data, **stand_ins):
    known = {f"m.{name}": value for name, value in stand_ins.items()}
    return pickles.Unpickler(io.BytesIO(data), known).load()


@pytest.mark.parametrize("protocol", range(6))
def test_plain_values_load_one_after_another(protocol):
    shared = [1.5, None, True, -(2**70), "é\n", ()]
    value = {"a": shared, (1, ("b", 2)): shared, 3: [list(range(300)), tuple(range(300))]}
    file = io.BytesIO(pickle.dumps(value, protocol) + pickle.dumps(7, protocol))
    assert [pickles.Unpickler(file, {}).load() for _ in range(2)] == [value, 7]


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"cos\ngetcwd\n)R.", "it asks for os.getcwd"),
        (b"(ios\ngetcwd\n.", "it asks for os.getcwd"),
        (b"\x82\x05.", "it asks for extension 5"),
        (b"Nr" + struct.pack("<I", 2**30) + b".", "claims slot 1073741824"),
        (b"Np1000000000\n.", "claims slot 1000000000"),
        (b"B" + struct.pack("<I", 2**32 - 1) + b"x.", "claims 4,294,967,295 bytes where 2 remain"),
        *[
            (code + struct.pack("<Q", 2**40) + b".", "it claims")
            for code in (b"\x8e", b"\x95", b"\x96")
        ],
        (b"})" + b"2\x86" * 80 + b"Ns.", "a key of more than 100 items"),
        (b"()" + b"q\0h\0\x86" * 80 + b"\x91.", "a key of more than 100 items"),
        (b"\x8f()" + b"\x85" * 5000 + b"\x90.", "a key of more than 100 items"),
        (b"Nt.", "its TUPLE lacks an operand"),
        (b"]N", "it is truncated"),
        (b"\xff\xd8", "byte 0 is .* which is no opcode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_costly_or_dangerous_pickle_is_refused(data, text):
    with pytest.raises(pickle.UnpicklingError, match=text):
        load(data)


def test_the_opcodes_are_limited(monkeypatch):
    monkeypatch.setattr(pickles, "MAX_OPCODES", 50)
    with pytest.raises(pickle.UnpicklingError, match="limit of 50 opcodes"):
        load(b"\x8f" * 60 + b".")


def test_a_pickle_cannot_change_a_stand_in():
    class Kind:
        size = 1

    load(b"cm\nKind\nN}Vsize\nK\x02s\x86b.", Kind=Kind)
    assert Kind.size == 1
