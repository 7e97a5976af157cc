"""Jobs that read their own data."""

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.data import files
from tests.data.files import BYTES, FLOAT, numbered, record, write_parts
from tests.support import plain_sgd, stored, variable


def job_of(function, kind="predict", config=None):
    job = flow.global_function(kind, config)(function)
    return lambda: tf.nest.map_structure(lambda x: x.numpy().tolist(), job().get())


def id_job(folder, *settings, config=None, **keywords):
    def read():
        records = flow.data.ofrecord_reader(folder, *settings, **keywords)
        return flow.data.OFRecordRawDecoder(records, "id", (), flow.int32)

    return job_of(read, config=config)


@pytest.mark.quick("lazy-native", "eager-tensorflow")
def test_reading_wraps_around_and_the_features_stay_together(tmp_path, mode, implementation):
    write_parts(tmp_path, numbered(0, 1, 2), numbered(3, 4), numbered(9), name="train_{:03}")

    def read():
        records = flow.data.ofrecord_reader(tmp_path, 3, 2, "train_", 3)
        assert records.shape == (3,)
        x = flow.data.ofrecord_raw_decoder(records, "x", (1, 2), flow.float)
        return flow.data.ofrecord_raw_decoder(records, "id", (), flow.int64), x

    job = job_of(read)
    for ids in ([0, 1, 2], [3, 4, 0], [1, 2, 3]):
        assert job() == (ids, [[[i, i / 2]] for i in ids])


@pytest.mark.parametrize(
    "devices, view, batches",
    [
        (2, "consistent", [[0, 1, 2, 20, 21], [10, 0, 1, 20, 21]]),
        (2, "mirrored", [[0, 1, 2, 10, 0, 20, 21, 20, 21, 20]]),
        (4, "consistent", [[0, 1, 2, 10, 20], [21, 0, 1, 2, 10]]),
    ],
)
def test_devices_divide_the_parts(tmp_path, mode, devices, view, batches):
    write_parts(tmp_path, numbered(0, 1, 2), numbered(10), numbered(20, 21))
    flow.config.cpu_device_num(devices)
    config = flow.FunctionConfig()
    config.default_logical_view(getattr(flow.scope, f"{view}_view")())

    def read():
        ids = flow.data.ofrecord_raw_decoder(
            flow.data.ofrecord_reader(tmp_path, 5, 3), "id", (), flow.int32
        )
        assert ids.shape == (5,) and (view == "mirrored" or ids.split_axis == 0)
        return ids

    job = flow.global_function(function_config=config)(read)
    assert [job().get().numpy_list()[0].tolist() for _ in batches] == batches


def test_a_reader_starts_no_tuning_thread_to_wait_for_when_freed(tmp_path, mode, monkeypatch):
    tuned, start = [], tf.data.Dataset.__iter__

    def recording(dataset):
        tuned.append(dataset.options().autotune.enabled)
        return start(dataset)

    monkeypatch.setattr(tf.data.Dataset, "__iter__", recording)
    write_parts(tmp_path, numbered(0, 1, 2))
    assert id_job(tmp_path, 2, 1)() == [0, 1]
    assert tuned == [False]


def test_shuffles(tmp_path):
    write_parts(tmp_path, *(numbered(2 * i, 2 * i + 1) for i in range(8)))
    job = id_job(tmp_path, 16, 8, shuffle_after_epoch=True)
    first, second, third = job(), job(), job()
    assert first == list(range(16)) == sorted(second) == sorted(third)
    assert first != second != third and second[1::2] == [i + 1 for i in second[::2]]

    def shuffled():
        flow.clear_default_session()
        return id_job(tmp_path, 12, 8, random_shuffle=True, shuffle_buffer_size=4)()

    tf.random.set_seed(0)
    try:
        order = shuffled()
        assert order == shuffled() != sorted(order)
    finally:
        tf.random.set_seed(None)
    assert len(set(order)) == 12 and all(i < place + 4 for place, i in enumerate(order))


@pytest.mark.quick("2-False")
@pytest.mark.parametrize("devices, xla", [(1, False), (2, False), (1, True)])
def test_each_micro_batch_reads_a_batch(tmp_path, devices, xla):
    write_parts(tmp_path, numbered(*range(12)))
    flow.config.cpu_device_num(devices)
    config = flow.FunctionConfig()
    config.train.num_gradient_accumulation_steps(3)
    config.use_xla_jit(xla)

    def train():
        ids = flow.data.ofrecord_raw_decoder(
            flow.data.ofrecord_reader(tmp_path, 2), "id", (), flow.float
        )
        plain_sgd().minimize(ids * variable("w", np.float32([0])))
        return ids

    job = job_of(train, "train", config)
    assert job() + job() == list(range(12))
    np.testing.assert_allclose(stored("w"), [-2.5 - 8.5], rtol=1e-6)


def test_short_lists_and_bytes(tmp_path, mode):
    write_parts(tmp_path, [record(x=(FLOAT, x), raw=(BYTES, [b"\xff\x02"])) for x in ([1], [2, 3])])

    def read():
        records = flow.data.ofrecord_reader(tmp_path, 2)
        raw = flow.data.OFRecordBytesDecoder(records, "raw")
        return (
            flow.data.ofrecord_raw_decoder(records, "x", (3,), flow.int8, auto_zero_padding=True),
            flow.data.ofrecord_raw_decoder(records, "raw", (2,), flow.uint8),
            flow.tensor_buffer_to_tensor(raw, flow.uint8, (2,)),
        )

    assert job_of(read)() == ([[1, 0, 0], [2, 3, 0]], [[255, 2]] * 2, [[255, 2]] * 2)


def test_a_fault_names_the_record_and_stops_the_reader(tmp_path, mode):
    write_parts(tmp_path, numbered(0, 1), [*numbered(2), record(other=(FLOAT, [1]))])
    job = id_job(tmp_path, 2, 2)
    assert job() == [0, 1]
    message = r"^ofrecord_raw_decoder: .*part-1, record 1: the feature `id` is missing"
    for _ in range(2 if mode == "lazy" else 1):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            job()


def test_a_corrupt_image_is_named_and_trains_nothing(tmp_path, mode):
    write_parts(tmp_path, [*files.labelled([files.picture(3, 3)]), record(encoded=(BYTES, [b"?"]))])

    def train():
        images = flow.data.OFRecordImageDecoder(flow.data.ofrecord_reader(tmp_path, 2), "encoded")
        x = flow.image.resize(images, (2, 2), dtype=flow.float)[0]
        plain_sgd().minimize(x * variable("w", np.float32([0])))

    job = flow.global_function("train")(train)
    message = "ofrecord_image_decoder: .*part-0, record 1: the feature `encoded` is not a whole"
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        job()
    assert mode == "eager" or stored("w") == 0


def test_missing_and_empty_parts_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"expected part-0 in .*gone, .* no such folder"):
        id_job(tmp_path / "gone")()
    write_parts(tmp_path, numbered(0), [], name="part-{:05}")
    message = "expected part-0 to part-1 .* found part-00000, part-00001; check data_part_num"
    with pytest.raises(FileNotFoundError, match=message):
        id_job(tmp_path, 1, 2)()
    with pytest.raises(ValueError, match="part-00001 is empty"):
        id_job(tmp_path, 1, 2, "part-", 5)()


def test_records_belong_to_their_job(tmp_path):
    kept = []
    flow.global_function()(
        lambda: kept.append(flow.data.ofrecord_reader(write_parts(tmp_path, numbered(0))))
    )()
    with pytest.raises(RuntimeError, match="each job needs a reader of its own"):
        job_of(lambda: flow.data.ofrecord_raw_decoder(kept[0], "id", (), flow.int32))()
    with pytest.raises(TypeError, match=r"tensor buffer of shape .* a decoder"):
        flow.identity(kept[0])


@pytest.mark.parametrize("devices", [1, 2])
def test_a_job_reads_a_dataset_pass_by_pass(mode, devices):
    flow.config.cpu_device_num(devices)
    dataset = tf.data.Dataset.range(5).map(lambda i: {"x": tf.cast(i, tf.float32), "y": (-i,)})
    batches = dataset.batch(2, drop_remainder=True)

    def train():
        batch = flow.data.dataset_reader(batches)
        assert devices == 1 or batch["x"].split_axis == 0
        plain_sgd().minimize(batch["x"] * variable("w", np.float32([0])))
        return batch["y"][0]

    job = job_of(train, "train")
    assert job() + job() == [0, -1, -2, -3]
    with pytest.raises(tf.errors.OutOfRangeError, match="job 'train' has ended"):
        job()
    assert stored("w") == -3 and job() == [0, -1]


def test_the_decoders_take_a_dataset_of_serialised_records_with_a_short_last_batch(tmp_path):
    write_parts(tmp_path, numbered(0, 1, 2))

    def read():
        records = flow.data.dataset_reader(
            lambda: flow.data.OFRecordDataset(tmp_path, batch_size=2)
        )
        return flow.data.ofrecord_raw_decoder(records, "id", (), flow.int32)

    job = job_of(read)
    assert (job(), job()) == ([0, 1], [2])


@pytest.mark.parametrize(
    "make, complaint",
    [
        (lambda: tf.data.Dataset.range(3), "was made inside job"),
        (lambda: [1, 2], "must be a tf.data.Dataset"),
        (
            lambda: lambda: tf.data.Dataset.from_tensors(tf.ragged.constant([[1], []])),
            "dense tensors",
        ),
    ],
)
def test_a_dataset_that_a_job_cannot_read(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        job_of(lambda: flow.data.dataset_reader(make()))()


def test_random_batches_change_with_each_call_and_not_with_the_devices():
    def draws(devices):
        flow.clear_default_session()
        flow.config.cpu_device_num(devices)
        normal = flow.random_normal_initializer(3, 2, seed=1)

        def draw():
            coins, plain = (
                flow.random.CoinFlip(4000, 1, 0.25),
                flow.data.decode_random((9,), flow.double),
            )
            assert (coins.dtype, plain.dtype, plain.shape) == (flow.int8, flow.double, (1, 9))
            return coins, flow.data.decode_random((10, 20), flow.float, 20, normal), plain

        job = job_of(draw)
        return job(), job()

    (coins, noise, plain), second = draws(1)
    assert set(coins) == {0, 1} and abs(np.mean(coins) - 0.25) < 0.03
    assert abs(np.mean(noise) - 3) < 0.15 and abs(np.std(noise) - 2) < 0.15
    assert 0 <= np.min(plain) < np.max(plain) < 1
    assert coins != second[0] and noise != second[1]
    assert [x[:2] for x in draws(3)] == [(coins, noise), second[:2]]


def test_an_error_spells_the_path_as_it_is(tmp_path):
    folder = tmp_path / "Zoë's 照片"
    folder.mkdir()
    (folder / "part-0").write_bytes(b"\x05")
    with pytest.raises(tf.errors.InvalidArgumentError, match="Zoë's 照片/part-0, record 0"):
        id_job(folder)()
