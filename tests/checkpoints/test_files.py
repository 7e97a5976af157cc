"""What is written, and what is read."""

import json
import os
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.checkpoints.models import arrays, assert_same, holder
from tests.support import stored
from tf_flowext._src.base import progress
from tf_flowext._src.storage import chunks

STORED = Path(__file__).parents[1] / "stored"
W = np.arange(6, dtype=np.float32).reshape(2, 3)
W_META = "shape {\n  dim: 2\n  dim: 3\n}\ndata_type: kFloat\n"


def as_oneflow_writes(root, name, array, meta=None):
    (root / name).mkdir(parents=True)
    array.tofile(root / name / "out")
    if meta:
        (root / name / "meta").write_bytes(meta.encode())


def test_the_layout_is_oneflows(tmp_path):
    flow.checkpoint.save(tmp_path / "a" / "b", {"w": W})
    root, raw = tmp_path / "a" / "b", struct.pack("<6f", 0, 1, 2, 3, 4, 5)
    assert os.listdir(tmp_path / "a") == ["b"]
    assert sorted(os.listdir(root)) == ["snapshot_done", "tf_flowext.json", "w"]
    assert (root / "w" / "out").read_bytes() == raw
    assert (root / "w" / "meta").read_text() == W_META
    assert json.loads((root / "tf_flowext.json").read_text()) == {
        "version": 1,
        "variables": {"w": {"dtype": "float32", "shape": [2, 3], "crc32": zlib.crc32(raw)}},
    }


@pytest.mark.parametrize(
    "meta",
    [
        W_META,
        "\ufeff" + W_META.replace("\n", "\r\n"),
        "# typed\ndata_type: 2 shape: { dim: [2, 3] }",
    ],
)
def test_oneflows_newer_files_load(tmp_path, meta):
    as_oneflow_writes(tmp_path, "w", W, meta)
    (tmp_path / "pickled_data").write_bytes(b"not read")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    holder(w=W)
    flow.load_variables(flow.checkpoint.get(tmp_path), ignore_mismatch=False)
    assert_same(arrays(), {"w": W})
    one = flow.checkpoint.get(tmp_path / "w")
    assert (one.shape, one.dtype, one.numpy().tolist()) == ((2, 3), flow.float32, W.tolist())


def test_oneflows_older_files_load_by_their_size(tmp_path):
    as_oneflow_writes(tmp_path, "w", W)
    holder(2, ["S(1)"], w=W)
    values = flow.checkpoint.get(str(tmp_path))
    flow.load_variables(values)
    assert_same(arrays(), {"w": W})
    for needs_a_type in (values["w"].numpy, lambda: flow.checkpoint.save(tmp_path / "x", values)):
        with pytest.raises(flow.checkpoint.CheckpointError, match="'w' has no meta"):
            needs_a_type()
    holder(w=W[0])
    with pytest.raises(ValueError, match=r"'w' is float32 \(3,\), which is 12 bytes.* has 24"):
        flow.load_variables(values)


def test_every_dtype_and_odd_arrays_come_back(tmp_path, small_pieces):
    dtypes = [*flow.dtypes(), tf.bool, tf.int16, tf.uint16, tf.uint32, tf.uint64]
    values = {t.name: np.arange(70).astype(t.as_numpy_dtype).reshape(7, 10) for t in dtypes}
    values |= {
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3)),
        "transposed": values["int32"].T,
        "odd": np.float32([np.nan, -0.0, np.inf]),
        "out": W,
        "dense/kernel:0": W,
        "重み 1": W,
    }
    flow.checkpoint.save(tmp_path, values | {"swapped": W.astype(">f4"), "tf": tf.Variable(W)})
    assert_same(arrays(flow.checkpoint.get(tmp_path)), values | {"swapped": W, "tf": W})
    assert flow.checkpoint.get(tmp_path / "dense%2Fkernel:0").name == "dense/kernel:0"


@pytest.mark.parametrize(
    "devices, layout, hierarchy",
    [
        (1, None, None),
        (2, ["B"], None),
        (3, ["S(0)"], None),
        (4, ["S(2)"], None),
        (4, ["S(1)", "S(0)"], (2, 2)),
        (4, ["B", "S(1)"], (2, 2)),
    ],
)
@pytest.mark.parametrize("piece_bytes", [12, 100, 300, 1 << 20])
def test_any_layout_in_any_pieces(tmp_path, monkeypatch, devices, layout, hierarchy, piece_bytes):
    monkeypatch.setattr(chunks, "BYTES_AT_ONCE", piece_bytes)
    whole = np.arange(1, 106, dtype=np.float32).reshape(3, 5, 7)
    as_oneflow_writes(tmp_path / "in", "v", whole)
    variable = holder(devices, layout, hierarchy, v=whole)["v"]
    flow.load_variables(flow.checkpoint.get(tmp_path / "in"))
    for shard, box in zip(variable.shards, variable.boxes, strict=True):
        index = np.ix_(*(span or range(size) for span, size in zip(box, whole.shape, strict=True)))
        np.testing.assert_array_equal(shard.numpy(), whole[index])
    flow.checkpoint.save(tmp_path / "saved")
    assert (tmp_path / "saved" / "v" / "out").read_bytes() == whole.tobytes()
    np.testing.assert_array_equal(variable.numpy(), whole)


def test_variables_of_every_dtype_move_in_pieces(tmp_path, small_pieces):
    values = {t.name: np.arange(120).astype(t.as_numpy_dtype) for t in flow.dtypes()}
    holder(2, ["S(0)"], **values)
    flow.load_variables(values)
    flow.checkpoint.save(tmp_path)
    assert_same(arrays(flow.checkpoint.get(tmp_path)), values)


def test_a_variable_may_be_a_scalar(tmp_path):
    holder(2, s=np.array(0.0))
    flow.load_variables({"s": np.array(1.5)})
    flow.checkpoint.save(tmp_path)
    assert_same(arrays(flow.checkpoint.get(tmp_path)), {"s": np.array(1.5)})
    assert np.asarray(flow.get_all_variables()["s"]) + 1 == 2.5


def test_loading_neither_moves_a_shard_nor_makes_its_reads_copy(tmp_path, small_pieces):
    def address(tensor):
        return np.frombuffer(memoryview(tensor), np.uint8).ctypes.data

    table = np.ones((64, 4), np.float32)
    (shard,) = holder(table=table)["table"].shards
    flow.load_variables({"table": table})
    before = address(shard.read_value())
    flow.checkpoint.save(tmp_path)
    flow.load_variables(flow.checkpoint.get(tmp_path))
    first, second = shard.read_value(), shard.read_value()
    assert address(first) == address(second) == before
    flow.load_variables({"table": 2 * table})
    assert (first.numpy() == 1).all() and (stored("table") == 2).all()


def test_two_variables_can_swap(small_pieces):
    a, b = np.arange(40.0), -np.arange(40.0)
    variables = holder(2, ["S(0)"], a=a, b=b)
    flow.load_variables({"a": a, "b": b})
    flow.load_variables({"a": variables["b"], "b": variables["a"]})
    assert_same(arrays(), {"a": b, "b": a})


def test_a_missing_variable_is_named_and_keeps_its_value(tmp_path, caplog):
    flow.checkpoint.save(tmp_path, {"w": W})
    holder(w=W, new=W)
    flow.load_variables({"new": W + 1})
    assert not caplog.text
    flow.load_variables(flow.checkpoint.get(tmp_path))
    assert "missing from the checkpoint, and keep their values: 'new'\n" in caplog.text
    assert_same(arrays(), {"w": W, "new": W + 1})


def test_many_unknown_names_give_few_warnings(caplog):
    holder(w=W)
    flow.load_variables({f"slot{i}": W for i in range(100)})
    assert len(caplog.records) == 6 and "95 more" in caplog.text


ODD_NAMES = ["../x", "/x", "a/../../x", "..\\x", "..", ".", "a\0", "snapshot_done", "a/b", "a%2Fb"]
ODD_NAMES += ["x" * 300, "x" * 301, "a\u3000b", "a\nb", "\ud800", "tf_flowext.json"]


def test_any_name_is_saved_inside_the_directory(tmp_path):
    values = {name: W + index for index, name in enumerate(ODD_NAMES)}
    flow.checkpoint.save(root := tmp_path / "a" / "b", values)
    assert_same(arrays(flow.checkpoint.get(root)), values)
    assert [path.parents[1] for path in tmp_path.rglob("out")] == [root] * len(values)
    assert all(map(str.isprintable, os.listdir(root)))


def test_a_job_with_odd_names_resumes(tmp_path):
    @flow.global_function("train")
    def train() -> flow.typing.Numpy:
        names = ["a\u3000b", "a\nb", "x" * 300]
        ones = flow.ones_initializer()
        loss = flow.math.square(sum(flow.get_variable(x, (1,), initializer=ones) for x in names))
        flow.optimizer.SGD(0.01, momentum=0.9).minimize(loss)
        return loss

    train()
    flow.checkpoint.save(tmp_path)
    losses = [train(), train()]
    flow.load_variables(flow.checkpoint.get(tmp_path), ignore_mismatch=False)
    assert [train(), train()] == losses


def test_a_stored_checkpoint_of_version_2():
    stored = flow.checkpoint.get(Path(__file__).parents[1] / "stored" / "checkpoint-2")
    assert_same(
        arrays(stored), {"w": np.float32([1, 2]), "a\nb": np.int64([3]), "x" * 300: np.int8([4])}
    )


@pytest.mark.parametrize(
    "values, error, complaint",
    [
        ({"": W}, ValueError, "'' cannot name a saved variable"),
        ({5: W}, ValueError, "5 cannot name a saved variable"),
        ({"w": "text"}, TypeError, "'w' must be an array of real numbers, got str"),
        ({"w": W * 1j}, TypeError, "real numbers, got complex"),
        ({"w": [[1], [1, 2]]}, ValueError, "'w' must be an array"),
        ([W], TypeError, "var_dict must map names"),
    ],
)
def test_bad_values_write_nothing(tmp_path, values, error, complaint):
    with pytest.raises(error, match=complaint):
        flow.checkpoint.save(tmp_path / "new", values)
    assert not os.listdir(tmp_path)


def test_bad_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flow.checkpoint.save("first", {"w": W})
    for taken in (".", "first", "first/snapshot_done"):
        with pytest.raises(FileExistsError, match="never replaces"):
            flow.checkpoint.save(taken, {"w": W + 1})
    for path in ("", "nosuch://bucket/x"):
        with pytest.raises(ValueError, match="mounted file system"):
            flow.checkpoint.save(path, {"w": W})
    with pytest.raises(TypeError, match="path must be a directory's path, got dict"):
        flow.checkpoint.save({"w": W}, "second")
    with pytest.raises(FileNotFoundError, match=r"none at .*second"):
        flow.checkpoint.get("second")
    with pytest.raises(flow.checkpoint.CheckpointError, match=r"did you mean .*first\?"):
        flow.checkpoint.get(".")
    assert_same(arrays(flow.checkpoint.get("first")), {"w": W})


def test_the_working_directory_and_a_link_stay_what_they_are(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "there")
    monkeypatch.chdir(tmp_path / "here")
    for path in (".", "../link"):
        flow.checkpoint.save(path, {"w": W})
        assert sorted(os.listdir(path)) == ["snapshot_done", "tf_flowext.json", "w"]
    assert (tmp_path / "link").is_symlink()


def test_an_eager_job_must_run_before_its_checkpoint(tmp_path):
    flow.enable_eager_execution()
    flow.checkpoint.save(tmp_path / "old", {"w": W})
    holder(w=W)
    with pytest.raises(RuntimeError, match="call 'hold' once first"):
        flow.load_variables(flow.checkpoint.get(tmp_path / "old"))
    with pytest.raises(RuntimeError, match="call 'hold' once first"):
        flow.checkpoint.save(tmp_path / "new")


def test_only_long_work_shows_progress(tmp_path, capsys, monkeypatch, small_pieces):
    holder(v=np.zeros(24))
    flow.checkpoint.save(tmp_path / "quick")
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setitem(progress._SECONDS_BETWEEN_REPORTS, "log", 0)
    flow.checkpoint.save(tmp_path / "slow")
    flow.load_variables(flow.checkpoint.get(tmp_path / "slow"))
    printed = capsys.readouterr().err
    for label in ("slow", "checking", "loading"):
        assert f"{label}: 25% of" in printed and f"{label}: 100% of" in printed


def test_a_checkpoint_of_format_1_opens_and_resumes(tmp_path):
    """The files are one step of this job, and must never be written again."""
    flow.config.cpu_device_num(2)

    @flow.global_function("train")
    def train() -> None:
        half, zeros = flow.bfloat16, flow.zeros_initializer()
        flow.get_variable("dense/half", (2,), half, zeros, trainable=False)
        w = flow.get_variable("w", (2, 3), initializer=zeros, distribute=flow.distribute.split(1))
        schedule = flow.optimizer.PiecewiseConstantScheduler([0], [0.5, 0.25])
        flow.optimizer.SGD(schedule, momentum=0.5).minimize(flow.math.reduce_sum(w))

    root = shutil.copytree(STORED / "checkpoint-1", tmp_path / "copy")
    values = flow.checkpoint.get(root)
    assert values.keys() == flow.get_all_variables().keys()
    assert all(value.crc32 is not None for value in values.values())
    flow.load_variables(values)
    assert stored("dense/half").tolist() == [1.5, -2]
    np.testing.assert_array_equal(stored("w"), W - 0.5)
    train()
    np.testing.assert_array_equal(stored("w"), W - 0.5 - (0.5 * 0.5 + 0.25))
    assert stored("System-Train-TrainStep-train").tolist() == [2]
