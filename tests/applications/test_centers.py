import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.applications.torch_writer import save

CENTERS = np.random.default_rng(0).standard_normal((38, 4)).astype("f4")
ERAS = {
    "checkpoint_gpu_{}.pt": lambda rows: {"epoch": 1, "state_dict_softmax_fc": {"weight": rows}},
    "softmax_fc_gpu_{}.pt": lambda rows: {"weight": rows},
    "rank_{}_softmax_weight.pt": lambda rows: rows,
    "rank:{}_softmax_weight.pt": lambda rows: rows,
}


def write(folder, ranks, era="softmax_fc_gpu_{}.pt"):
    for rank, rows in enumerate(np.array_split(CENTERS, ranks)):
        save(ERAS[era](rows), folder / era.format(rank))
        save(-rows, folder / f"rank_{rank}_softmax_weight_mom.pt")


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("ranks", [1, 12])
def test_joins_the_ranks_in_numeric_order(tmp_path, era, ranks):
    write(tmp_path, ranks, era)
    head = flow.PartialFC(38)
    head.load_arcface_torch(tmp_path)
    np.testing.assert_array_equal(head.centers.numpy(), CENTERS)


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_layer_keeps_the_centers_through_its_first_call(tmp_path, replicas):
    write(tmp_path, 8)
    devices = [f"CPU:{index}" for index in range(replicas)]
    strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
    with strategy.scope():
        head = flow.keras.PartialFC(38, m2=0, scale=1)
    head.load_arcface_torch(str(tmp_path))
    losses = strategy.run(lambda: head(tf.constant(CENTERS[:1]), tf.constant([37])))
    units = CENTERS / np.linalg.norm(CENTERS, axis=1, keepdims=True)
    expected = np.log(np.exp(units @ units[0]).sum()) - units[37] @ units[0]
    np.testing.assert_allclose(strategy.experimental_local_results(losses)[0], [expected], 1e-5)
    np.testing.assert_array_equal(head.centers.numpy(), CENTERS)


@pytest.mark.parametrize("rank", [0, 2, 3])
def test_names_a_missing_rank(tmp_path, rank):
    write(tmp_path, 4)
    (tmp_path / f"softmax_fc_gpu_{rank}.pt").unlink()
    with pytest.raises((FileNotFoundError, ValueError), match=f"rank {rank} is missing"):
        flow.PartialFC(38).load_arcface_torch(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("softmax_fc_gpu_2.pt", {"weight": CENTERS}, "38 classes, but ranks 0 to 2 .* hold 76"),
        ("softmax_fc_gpu_1.pt", {"weight": CENTERS[:19, :3]}, r"\(19, 3\), but rank 1 of 2"),
        ("softmax_fc_gpu_1.pt", {"weight": CENTERS[0]}, "not a matrix"),
        ("softmax_fc_gpu_1.pt", {}, "has no 'weight'"),
        ("rank_0_softmax_weight.pt", CENTERS, "several runs"),
    ],
)
def test_refuses_a_file_that_does_not_belong(tmp_path, name, content, message):
    write(tmp_path, 2)
    save(content, tmp_path / name)
    with pytest.raises(ValueError, match=message):
        flow.PartialFC(38).load_arcface_torch(tmp_path)


def test_refuses_an_empty_folder_and_a_head_of_another_shape(tmp_path):
    head = flow.PartialFC(38)
    with pytest.raises(FileNotFoundError, match="save_all_states"):
        head.load_arcface_torch(tmp_path)
    write(tmp_path, 2)
    head.build((None, 5))
    with pytest.raises(ValueError, match="have 5 features, but got 4"):
        head.load_arcface_torch(tmp_path)
    with pytest.raises(ValueError, match="sub_centers=3"):
        flow.PartialFC(38, sub_centers=3).load_arcface_torch(tmp_path)
