"""The GPT loader, against windows that are cut from the joined documents."""

import itertools
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tf_flowext as flow
from tests.support import plain_sgd, variable
from tf_flowext._src.data import megatron

CODES = {"u1": 1, "<i4": 4, "<i8": 5, "<u2": 8}


def write(folder, sizes, dtype="<u2"):
    """The tokens count up from 0, so each says where it came from."""
    np.arange(sum(sizes)).astype(dtype).tofile(folder / "c.bin")
    count, starts = len(sizes), [0, *itertools.accumulate(sizes)][:-1]
    addresses = [start * np.dtype(dtype).itemsize for start in starts]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], count, count + 1)
    columns = struct.pack(f"<{count}i{2 * count + 1}q", *sizes, *addresses, *range(count + 1))
    (folder / "c.idx").write_bytes(header + columns)
    return str(folder / "c")


def loader(prefix, length=4, batch_size=2, **settings):
    @flow.global_function()
    def job() -> flow.typing.Numpy:
        return flow.data.megatron_gpt_mmap_data_loader(prefix, length, 100, batch_size, **settings)

    return job


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=8).filter(any),
    st.integers(1, 12),
    st.sampled_from(list(CODES)),
)
def test_samples_tile_the_epochs(tmp_path_factory, sizes, length, dtype):
    corpus = megatron.Corpus(write(tmp_path_factory.mktemp("corpus"), sizes, dtype))
    total, documents = sum(sizes), range(len(sizes))
    plain, mixed = (megatron.Samples(corpus, documents, length, x) for x in (False, True))
    for number in range(total):
        expected = (number * length + np.arange(length + 1)) % total
        np.testing.assert_array_equal(plain.get(number, 5), expected)
    # That many samples are `length` epochs, so each token is an input that many times.
    rows = np.array([mixed.get(number, 5) for number in range(total)], int)
    assert np.bincount(rows[:, :-1].ravel()).tolist() == [length] * total
    last_tokens = np.cumsum(sizes) - 1
    assert ((np.diff(rows) == 1) | np.isin(rows[:, :-1], last_tokens)).all()


def test_a_job_reads_its_share_in_order(tmp_path, mode):
    flow.config.cpu_device_num(2)
    settings = {"split_sizes": [2, 1, 1], "split_index": 1, "dtype": flow.int32, "nd_sbp": ["B"]}
    job = loader(write(tmp_path, [5] * 8), shuffle=False, **settings)
    rows = np.concatenate([job(), job()])
    assert rows.dtype == np.int32
    assert rows.tolist() == [[20 + (4 * row + i) % 10 for i in range(5)] for row in range(4)]


@pytest.mark.parametrize(
    "settings", [{}, {"random_seed": 7, "start_from_saved_progress": True, "nd_sbp": ["S(0)"]}]
)
def test_a_checkpoint_resumes_at_the_next_batch_on_other_devices(tmp_path, settings):
    prefix = write(tmp_path, [7] * 20)
    job = loader(prefix, **settings)
    assert job()[:, 0].tolist() != job()[:, 0].tolist()
    flow.checkpoint.save(str(tmp_path / "saved"))
    expected = job()
    flow.clear_default_session()
    flow.config.cpu_device_num(2)
    job = loader(prefix, **settings)
    flow.load_variables(flow.checkpoint.get(str(tmp_path / "saved")))
    np.testing.assert_array_equal(job(), expected)
    if settings:
        name = "gpt_data_loader-iteration-sq4-sa100-bs2-sd7-sp1-spi0-S0"
        assert flow.get_all_variables()[name].numpy().tolist() == [3]


def test_each_micro_batch_is_new(tmp_path):
    prefix, config = write(tmp_path, [50]), flow.FunctionConfig()
    config.train.num_gradient_accumulation_steps(3)

    @flow.global_function("train", config)
    def job() -> flow.typing.Numpy:
        tokens = flow.data.MegatronGPTMMapDataLoader(prefix, 2, 9, 1, shuffle=False)
        plain_sgd().minimize(variable("w", [1.0]))
        return tokens

    assert job().tolist() == [[0, 1, 2], [2, 3, 4], [4, 5, 6]]


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("idx", lambda x: b"TNTIDX" + x, "not an index of Megatron-LM's mmap format"),
        ("idx", lambda x: b"", "not an index"),
        ("idx", lambda x: x[:-1], "must have 82 bytes for 2 documents, got 81"),
        ("bin", lambda x: x[:-2], "5 tokens of document 1 at byte 10, but .* has 9 tokens"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, suffix, change, message):
    prefix, path = write(tmp_path, [5, 5]), tmp_path / f"c.{suffix}"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        loader(prefix)()


def test_bad_arguments_are_named(tmp_path):
    prefix = write(tmp_path, [5, 5])
    with pytest.raises(FileNotFoundError, match=r"the path without \.idx or \.bin"):
        loader(f"{prefix}.bin")()
    with pytest.raises(ValueError, match=r"share 1 of \(99, 1\) has no tokens"):
        loader(prefix, split_sizes=[99, 1], split_index=1)()
    with pytest.raises(ValueError, match=r"split_index must pick .* got 1"):
        loader(prefix, split_index=1)()
