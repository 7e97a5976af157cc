"""OneRec files, whose records are written here with Google's FlatBuffers library."""

import struct

import flatbuffers
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tf_flowext as flow
from tf_flowext._src.data import onerec_files, xxh64

KINDS = {"int8": 1, "int32": 3, "int64": 4, "float32": 5, "float64": 6}
# From the xxHash library, for the first so many of the bytes `(7 * i + 1) % 256`.
DIGESTS = {
    0: 0xEF46DB3751D8E999,
    1: 0x8A4127811B21E730,
    4: 0x22EDA2CF6AF4C124,
    8: 0xC6F1803A5E0B3222,
    15: 0x514C6F58D37CE6F1,
    31: 0x6AB1C40E29F50073,
    32: 0x5A0756FBE9ECD3D1,
    63: 0x10DD94885C71894A,
    101: 0x6BF452176F29BC13,
}


def example(**arrays):
    builder = flatbuffers.Builder()

    def table(*fields, kind=None):
        builder.StartObject(3)
        for slot, offset in fields:
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        if kind:
            builder.PrependUint8Slot(1, kind, 0)
        return builder.EndObject()

    def feature(name, array):
        values = table((0, builder.CreateNumpyVector(array.ravel())))
        shape = builder.CreateNumpyVector(np.array(array.shape, np.int32))
        tensor = table((0, shape), (2, values), kind=KINDS[array.dtype.name])
        return table((0, builder.CreateString(name)), (1, tensor))

    features = [feature(name, np.asarray(arrays[name])) for name in sorted(arrays)]
    builder.StartVector(4, len(features), 4)
    for each in reversed(features):
        builder.PrependUOffsetTRelative(each)
    builder.Finish(table((0, builder.EndVector())), b"1REC")
    return bytes(builder.Output())


def write(path, payloads):
    with open(path, "wb") as file:
        for payload in payloads:
            header = b"^ONEREC$" + struct.pack("<ii", 0, len(payload))
            first, last = (struct.pack(">Q", x) for x in xxh64.digests([header, payload]))
            file.write(header + first + payload + bytes(-len(payload) % 8) + last)
    return path


def job_of(files, decode, **settings):
    @flow.global_function()
    def job():
        return decode(flow.data.onerec_reader(files, **settings))

    return job


def ids(records):
    return flow.data.onerec_decoder(records, "id", flow.int32, ())


def numbered(tmp_path, counts=(3, 2)):
    numbers = iter(np.arange(sum(counts), dtype=np.int32))
    return [
        write(tmp_path / f"{part}.onerec", [example(id=next(numbers)) for _ in range(count)])
        for part, count in enumerate(counts)
    ]


def test_the_checksum_is_xxh64():
    strings = [bytes((7 * i + 1) % 256 for i in range(size)) for size in DIGESTS]
    assert xxh64.digests(strings * 2).tolist() == [*DIGESTS.values()] * 2


def test_each_way_to_decode(tmp_path, mode):
    grids = np.random.default_rng(0).random((3, 2, 3))
    lists = [np.arange(1, size + 1) for size in (2, 0, 3)]
    # A feature that only one record has moves the others' places in it.
    payloads = [
        example(grid=grid, list=values, **({"a": np.int8([1])} if len(values) == 2 else {}))
        for grid, values in zip(grids, lists, strict=True)
    ]

    def decode(records):
        return [
            flow.data.OneRecDecoder(records, "grid", flow.double, (2, 3)),
            flow.data.OneRecDecoder(records, "grid", flow.double, (3, 2), reshape=(-1, 2)),
            flow.data.OneRecDecoder(records, "list", flow.int64, (4,), batch_padding=(4,)),
            flow.data.OneRecDecoder(records, "list", flow.int64, (9,), True, batch_padding=(-1,)),
        ]

    job = job_of([write(tmp_path / "a", payloads)], decode, batch_size=3)
    plain, reshaped, padded, dynamic = (x.numpy().tolist() for x in job().get())
    assert (plain, reshaped) == (grids.tolist(), grids.reshape(3, 3, 2).tolist())
    assert padded == [[1, 2, 0, 0], [0, 0, 0, 0], [1, 2, 3, 0]]
    assert dynamic == [[1, 2, 0], [0, 0, 0], [1, 2, 3]]


def test_it_wraps_around(tmp_path, mode):
    flow.config.cpu_device_num(2)
    job = job_of(numbered(tmp_path), ids, batch_size=4)
    assert [job().get().tolist() for _ in range(2)] == [[0, 1, 2, 3], [4, 0, 1, 2]]


@pytest.mark.parametrize("shuffle_mode", ["instance", "batch"])
def test_a_shuffled_reader_resumes(tmp_path, shuffle_mode):
    files = numbered(tmp_path, (12, 12))
    settings = {"batch_size": 2, "shuffle_buffer_size": 4, "shuffle_after_epoch": True}
    settings |= {"random_shuffle": True, "shuffle_mode": shuffle_mode}
    job = job_of(files, ids, **settings)
    batches = np.array([job().get().numpy() for _ in range(60)])
    assert {*batches.flat} == {*range(24)} and (np.diff(batches[:, 0]) % 12 != 2).sum() > 10
    assert (batches[:, 1] == batches[:, 0] + 1).all() == (shuffle_mode == "batch")
    flow.checkpoint.save(str(tmp_path / "saved"))
    expected = [job().get().tolist() for _ in range(3)]
    flow.clear_default_session()
    job = job_of(files, ids, **settings)
    flow.load_variables(flow.checkpoint.get(str(tmp_path / "saved")))
    assert [job().get().tolist() for _ in range(3)] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("di", flow.int32, ()), "record 0 of .*0.onerec has no feature 'di'"),
        (("id", flow.int64, ()), "holds int32 in 'id', not int64"),
        (("id", flow.int32, (1,)), "has 0 axes in 'id', not 1"),
        (("id", flow.int32, (2,), False, (-1,)), r"has shape \(1,\) in 'id'.* declared \(2,\)"),
    ],
)
def test_a_feature_that_does_not_fit_is_named(tmp_path, arguments, message):
    job = job_of(numbered(tmp_path), lambda x: flow.data.onerec_decoder(x, *arguments))
    with pytest.raises(ValueError, match=message):
        job()


def parsed(path):
    examples = onerec_files.Examples("op", list(onerec_files.frames("op", str(path))), True)
    return examples.tensors("id", "int32", 1)[2].tolist()


def test_any_changed_or_missing_byte_is_noticed(tmp_path):
    path = write(tmp_path / "a", [example(id=np.int32([5, 6]))])
    whole = path.read_bytes()
    assert parsed(path) == [5, 6]
    size = struct.unpack_from("<i", whole, 12)[0]
    for at in (*range(1, 24 + size), *range(len(whole) - 8, len(whole))):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"damaged|truncated"):
                parsed(path)


@given(st.integers(0, 255))
def test_a_wrong_payload_with_a_right_checksum_is_read_within_its_bounds(tmp_path_factory, value):
    good, path = example(id=np.int32([5, 6])), tmp_path_factory.mktemp("onerec") / "a"
    for at in range(len(good)):
        write(path, [good[:at] + bytes([value]) + good[at + 1 :], good])
        try:
            assert parsed(path)[-2:] == [5, 6]
        except ValueError as error:
            assert str(error).startswith("op: record 0 of ")
