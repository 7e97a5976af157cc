"""The writer, and OneFlow's protobuf messages."""

import gc
import struct

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

import tf_flowext as flow
from tests.data import files
from tests.support import run_python

KINDS = {"bytes": 1, "float": 2, "double": 3, "int32": 4, "int64": 5}


def message_class():
    """OFRecord, from the field numbers of the format. On the wire, a map is a list of entries."""
    repeated = "label: LABEL_REPEATED"
    lists = "".join(
        f'message_type {{name: "{k}s" '
        f'field {{name: "value" number: 1 {repeated} type: TYPE_{k.upper()}}}}}'
        for k in KINDS
    )
    kinds = "".join(
        f'field {{name: "{k}" number: {n} type_name: ".{k}s"}}' for k, n in KINDS.items()
    )
    schema = f"""name: "test.proto" {lists}
        message_type {{name: "Feature" {kinds}}}
        message_type {{name: "Entry" field {{name: "key" number: 1 type: TYPE_STRING}}
                       field {{name: "value" number: 2 type_name: ".Feature"}}}}
        message_type {{name: "Record"
                       field {{name: "entries" number: 1 {repeated} type_name: ".Entry"}}}}"""
    schema = schema.replace("type_name", "type: TYPE_MESSAGE type_name")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(schema, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Record"))


def test_protobuf_parses_a_written_record(tmp_path):
    cases = {
        "text": ("é", "bytes", ["é".encode()]),
        "zeros": ([b"a\0", b"\0"], "bytes", [b"a\0", b"\0"]),
        "python floats": ([1, 0.5], "float", [1, 0.5]),
        "tensor": (tf.constant([[1.5], [2]]), "float", [1.5, 2]),
        "float64": (np.array([0.1]), "double", [0.1]),
        "uint8": (np.uint8([255]), "int32", [255]),
        "int32": (np.int32(-3), "int32", [-3]),
        "flag": (True, "int32", [1]),
        "python ints": ([[-1], [2**62]], "int64", [-1, 2**62]),
        "nothing": (np.zeros(0, np.int64), "int64", []),
    }
    with flow.data.OFRecordWriter(tmp_path / "part-0") as writer:
        writer.write({key: given for key, (given, *_) in cases.items()})
    data = (tmp_path / "part-0").read_bytes()
    assert struct.unpack("<q", data[:8]) == (len(data) - 8,)
    found = {
        entry.key: (kind.name, list(values.value))
        for entry in message_class().FromString(data[8:]).entries
        for kind, values in entry.value.ListFields()
    }
    assert found == {key: (kind, values) for key, (_, kind, values) in cases.items()}


def test_the_file_appears_whole_or_not_at_all(tmp_path):
    path = tmp_path / "part-0"
    path.write_bytes(b"earlier")
    with pytest.raises(KeyboardInterrupt), flow.data.OFRecordWriter(path) as writer:
        writer.write({"x": 1})
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"
    with flow.data.OFRecordWriter(path) as writer:
        writer.write({"x": [7.0]})
        assert path.read_bytes() == b"earlier"
    assert path.read_bytes() == files.framed(files.record(x=(files.FLOAT, [7])))
    with pytest.raises(ValueError, match="is closed"):
        writer.write({"x": 1})


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_writer_that_is_never_closed_says_where_its_records_are(tmp_path, caplog):
    flow.data.OFRecordWriter(tmp_path / "part-0").write(b"kept")
    gc.collect()
    (partial,) = tmp_path.iterdir()
    assert str(partial) in caplog.text and partial.read_bytes() == files.framed(b"kept")


@pytest.mark.parametrize(
    "record, complaint",
    [
        ({}, "from 1 to 50 bytes, got 0"),
        (bytes(51), "from 1 to 50 bytes, got 51"),
        ({"x": None}, "the feature 'x' must hold only"),
        ({"x": [1, "a"]}, "the feature 'x' must hold only"),
        ({"x": [[1], [2, 3]]}, "the feature 'x' must hold only"),
        ({"x": [2**63, -1]}, "the feature 'x' must hold only"),
        ({"x": np.uint64(2**63)}, "the feature 'x' must hold only"),
        ({3: 1}, "name must be a string, got 3"),
        ([1], "must be a dict, an OFRecord message or bytes"),
    ],
)
def test_a_bad_record_is_refused_and_spoils_nothing(tmp_path, record, complaint):
    with flow.data.OFRecordWriter(tmp_path / "part-0", max_record_bytes=50) as writer:
        with pytest.raises((TypeError, ValueError), match=complaint):
            writer.write(record)
        writer.write(b"good")
    assert (tmp_path / "part-0").read_bytes() == files.framed(b"good")


@pytest.mark.thorough
def test_a_conversion_script_imports_the_messages(tmp_path):
    code = """
import pickle, tf_flowext
tf_flowext.compat.install()
import oneflow.core.record.record_pb2 as ofrecord
from oneflow.core.record import record_pb2
assert record_pb2 is ofrecord
label = ofrecord.Feature(int64_list=ofrecord.Int64List(value=[-2, 5]))
message = pickle.loads(pickle.dumps(ofrecord.OFRecord(feature={"label": label})))
with tf_flowext.data.OFRecordWriter(PATH) as writer:
    writer.write(message)
"""
    run_python(code.replace("PATH", repr(str(tmp_path / "part-0"))))
    expected = files.record(label=(files.INT64, [-2, 5]))
    assert (tmp_path / "part-0").read_bytes() == files.framed(expected)
