"""Checkpoints where no folder can be renamed, on a URL, and after a kill at any step."""

import contextlib
import errno
import os
import secrets
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.checkpoints.models import arrays, assert_same
from tests.checkpoints.test_atomicity import Interrupting
from tf_flowext._src.base import drafts, urls
from tf_flowext._src.base.draft_notes import Note
from tf_flowext._src.cli.main import main
from tf_flowext._src.storage import chunks

W = np.arange(6.0)
VALUES = {"a": W, "b/c": W + 1}
ENTRIES = ["a", "b%2Fc", "snapshot_done", "tf_flowext.json"]


@pytest.fixture(params=["a disk", "no folder is renamed", "nothing is renamed"])
def file_system(request, monkeypatch):
    rename = Path.rename

    def limited(source, target):
        if request.param == "nothing is renamed" or source.is_dir():
            raise OSError(errno.ENOTSUP, "Operation not supported")
        return rename(source, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    if request.param != "a disk":
        monkeypatch.setattr(Path, "rename", limited)


@contextlib.contextmanager
def kills(folder, monkeypatch):
    """Gives a copy of `folder` for each step in the block, as a kill just then would leave it."""
    copies, is_copying = [], []

    def after_a_copy(function):
        def call(*args, **kwargs):
            if not is_copying:
                is_copying.append(True)
                copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}"))
                is_copying.clear()
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for owner, name in [(Path, "rename"), (Path, "unlink"), (os, "rmdir"), (os, "fsync")]:
            patch.setattr(owner, name, after_a_copy(getattr(owner, name)))
        yield copies


@pytest.mark.parametrize("exists", [False, True])
def test_a_save_killed_at_any_step_is_whole_or_makes_way(
    tmp_path, monkeypatch, file_system, exists
):
    (root := tmp_path / "root").mkdir()
    if exists:
        (root / "x").mkdir()
    with kills(root, monkeypatch) as copies:
        flow.checkpoint.save(root / "x", VALUES)
    assert os.listdir(root) == ["x"] and sorted(os.listdir(root / "x")) == ENTRIES

    unfinished = 0
    for copy in map(Path, (root, *copies)):
        if (copy / "x" / "snapshot_done").exists():
            assert_same(arrays(flow.checkpoint.get(copy / "x")), VALUES)
            with pytest.raises(FileExistsError):
                flow.checkpoint.save(copy / "x", {"new": W})
            continue
        unfinished += 1
        with pytest.raises((FileNotFoundError, ValueError), match=r"none at|has not finished"):
            flow.checkpoint.get(copy / "x")
        flow.checkpoint.save(copy / "x", {"new": W})
        assert_same(arrays(flow.checkpoint.get(copy / "x")), {"new": W})
        assert not [*copy.rglob("*-partial")]
    assert unfinished > 5


def test_a_manager_killed_while_it_prunes_lists_only_whole_ones(tmp_path, monkeypatch, file_system):
    manager = flow.train.SimpleCheckPointManager(root := tmp_path / "root")
    manager.save(VALUES)
    with kills(root, monkeypatch) as copies:
        manager.save(VALUES)
        manager.prune(1)
    assert os.listdir(root) == manager.list_checkpoints() and len(os.listdir(root)) == 1
    for copy in map(Path, copies):
        manager = flow.train.SimpleCheckPointManager(copy)
        for name in manager.list_checkpoints():
            assert_same(arrays(flow.checkpoint.get(copy / name)), VALUES)
        manager.save({})
        manager.prune(1)
        assert not [*copy.rglob("out")]


def test_clearing_up_spares_what_is_not_the_killed_saves(tmp_path):
    (draft := tmp_path / "x" / drafts.PARTIAL).mkdir(parents=True)
    for name in ("x/a", "x/mine", "outside"):
        (tmp_path / name).touch()
    for names in (["a"], ["a", "mine", "../outside"]):
        (draft / drafts.PARTIAL).write_text(Note("", names, "done").text())
        with pytest.raises(FileExistsError, match="never replaces"):
            flow.checkpoint.save(tmp_path / "x", VALUES)
    assert all((tmp_path / name).exists() for name in ("x/a", "x/mine", "outside"))


def test_the_next_writer_deletes_this_hosts_dead_drafts_of_any_name(tmp_path):
    with (
        drafts.replacing(tmp_path / "live" / "file") as draft,
        drafts.new_folder("pack", tmp_path / "live" / "packed", "part-0") as work,
    ):
        draft.touch()
        (work / "part-0").touch()
        shutil.copytree(tmp_path / "live", dead := tmp_path / "dead")
    elsewhere = drafts.beside(dead / "elsewhere")
    elsewhere.mkdir()
    (elsewhere / drafts.PARTIAL).write_text(Note("another host").text())
    assert len(os.listdir(dead)) == 3 and sorted(os.listdir(tmp_path / "live")) == [
        "file",
        "packed",
    ]
    flow.checkpoint.save(dead / "other", VALUES)
    assert sorted(os.listdir(dead)) == [elsewhere.name, "other"]


@pytest.fixture
def url(monkeypatch):
    """A folder in TensorFlow's memory, on which nothing can be renamed."""
    monkeypatch.delattr(tf.io.gfile, "rename")
    yield (root := f"ram://{secrets.token_hex(4)}/run")
    urls.Url(root).parent.delete()


def names_in(url):
    return sorted(name.rstrip("/") for name in tf.io.gfile.listdir(url))


def test_a_url_holds_the_same_files_and_gets_its_marker_last(url, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(chunks, "BYTES_AT_ONCE", 16)
    values, opened, plain = VALUES | {"empty": np.zeros(0)}, [], tf.io.gfile.GFile
    with monkeypatch.context() as patch:
        patch.setattr(tf.io.gfile, "GFile", lambda *x: opened.append(x) or plain(*x))
        flow.checkpoint.save(f"{url}/", values)
    assert [path for path, mode in opened if mode == "wb"][-1] == f"{url}/snapshot_done"
    flow.checkpoint.save(tmp_path / "local", values)
    assert names_in(url) == sorted(os.listdir(tmp_path / "local"))
    for file in filter(Path.is_file, (tmp_path / "local").rglob("*")):
        assert (
            plain(f"{url}/{file.relative_to(tmp_path / 'local')}", "rb").read() == file.read_bytes()
        )

    assert_same(arrays(flow.checkpoint.get(url)), values)
    assert np.array_equal(flow.checkpoint.get(f"{url}/a").numpy(), W)
    with pytest.raises(FileExistsError, match="never replaces"):
        flow.checkpoint.save(url, VALUES)
    with pytest.raises(FileNotFoundError, match="none at ram://"):
        flow.checkpoint.get(f"{url}/missing")
    main(["checkpoint", "verify", url])
    assert "every checksum matches" in capsys.readouterr().out
    main(["checkpoint", "convert", url, str(tmp_path / "tf")])
    assert np.array_equal(
        tf.train.load_variable(str(tmp_path / "tf"), "a/.ATTRIBUTES/VARIABLE_VALUE"), W
    )
    tf.io.gfile.remove(f"{url}/a/out")
    tf.io.write_file(f"{url}/a/out", (W + 1).tobytes())
    with pytest.raises(flow.checkpoint.CheckpointError, match=r"'a' is damaged.*checksum"):
        flow.checkpoint.get(url)["a"].numpy()


def failing():
    raise tf.errors.UnavailableError(None, None, "the bucket is away")


def killed_save(path, monkeypatch):
    """A save that stops half way, and has no chance to clear up."""
    with monkeypatch.context() as patch, pytest.raises(tf.errors.UnavailableError):
        patch.setattr(urls, "sweep", lambda path: None)
        flow.checkpoint.save(path, {"old": W, "b": Interrupting(failing)})


def test_an_unfinished_save_to_a_url_is_refused_and_then_replaced(url, monkeypatch):
    killed_save(url, monkeypatch)
    with pytest.raises(flow.checkpoint.CheckpointError, match="has not finished"):
        flow.checkpoint.get(url)
    flow.checkpoint.save(url, VALUES)
    assert names_in(url) == ENTRIES


def test_a_failed_upload_names_its_file_and_leaves_nothing(url, monkeypatch):
    close = tf.io.gfile.GFile.close
    monkeypatch.setattr(
        tf.io.gfile.GFile, "close", lambda x: failing() if x.name.endswith("a/out") else close(x)
    )
    with pytest.raises(OSError, match=r"was not saved: the bucket is away: ram://.*/a/out"):
        flow.checkpoint.save(url, VALUES)
    assert not tf.io.gfile.exists(f"{url}/a/out") and not tf.io.gfile.exists(url)


def test_of_two_saves_to_one_url_the_earlier_fails(url):
    with pytest.raises(FileExistsError, match="another save has taken over"):
        flow.checkpoint.save(url, {"x": Interrupting(lambda: flow.checkpoint.save(url, VALUES))})
    found = flow.checkpoint.get(f"{url}/a")
    assert np.array_equal(found.numpy(), W) and found.crc32 == zlib.crc32(W.tobytes())


def test_a_manager_on_a_url(url, monkeypatch):
    @flow.global_function()
    def count() -> flow.typing.Numpy:
        counter = flow.get_variable("n", (1,), initializer=flow.zeros_initializer())
        flow.assign(counter, counter + 1)
        return counter

    manager = flow.train.SimpleCheckPointManager(url)
    for _ in range(3):
        count()
        manager.save()
    killed_save(f"{url}/snapshot_20990101_000000_000000", monkeypatch)
    count()
    manager.initialize_or_restore()
    assert count() == 3
    manager.save()
    manager.prune(2)
    assert names_in(url) == manager.list_checkpoints() and len(names_in(url)) == 2
