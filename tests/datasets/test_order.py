"""An epoch is a permutation, fixed by the seed and the epoch, divided among workers and resumable."""

import numpy as np
import pytest
import tensorflow as tf

from tf_flowext._src.datasets import order, pair_drawing

GOLDEN = [2, 5, 8, 11, 1, 4, 10, 6, 9, 0, 7, 3]


def listed(*args, **options):
    dataset = order.batches(*args, **options)
    batches = [x.tolist() for x in dataset.as_numpy_iterator()]
    assert len(dataset) == len(batches)
    return batches


@pytest.mark.quick("1", "10", "65537")
@pytest.mark.parametrize("total", [1, 2, 3, 9, 10, 255, 65536, 65537, 1_000_003])
def test_an_epoch_has_each_image_once(total):
    assert sorted(np.concatenate(listed(total, 4096, True, 0))) == list(range(total))


def test_the_seed_and_the_epoch_fix_the_order_on_every_version():
    # A run that resumes after an upgrade must meet the same order.
    assert listed(12, 12, True, 1, epoch=2) == [GOLDEN]
    others = [listed(12, 12, True, seed, epoch=epoch)[0] for seed, epoch in [(2, 1), (1, 3)]]
    assert GOLDEN not in others


def test_without_a_seed_each_pass_has_a_new_order():
    dataset = order.batches(50, 50, True)
    first, second = (next(dataset.as_numpy_iterator()).tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(50))


def test_the_start_of_a_huge_sorted_set_is_uniform_and_unrelated():
    total = 42_474_557
    (drawn,) = order.batches(total, 40_000, True, 0).take(1).as_numpy_iterator()
    cells = np.histogram2d(drawn[::2], drawn[1::2], 10, [(0, total)] * 2)[0]
    # Chi-squared with 99 degrees of freedom passes 150 once in a thousand times.
    assert ((cells - 200) ** 2 / 200).sum() < 150
    assert len(listed(total, 1, True, 0, skip=total - 2)) == 2


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_workers_divide_each_batch_and_resume_at_any(drop_remainder):
    options = {"shuffle": True, "seed": 5, "drop_remainder": drop_remainder}
    whole = listed(25, 6, **options)
    assert [len(x) for x in whole] == [6, 6, 6, 6] + [1] * (not drop_remainder)
    for worker in range(3):
        share = [x[worker::3] for x in whole[2:] if x[worker::3]]
        assert listed(25, 2, shard=(worker, 3), skip=2, **options) == share


@pytest.mark.parametrize(
    "options, complaint",
    [
        ({"shard": (2, 2), "seed": 0}, r"shard must be \(index, count\) .* got \(2, 2\)"),
        ({"shard": (0, 2)}, "need a seed"),
        ({"skip": 1}, "need a seed"),
        ({"skip": 4, "seed": 0}, "at most the epoch's 3 batches, got 4"),
        ({"seed": -1}, "seed must be at least 0, got -1"),
    ],
)
def test_bad_options_are_named(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        order.batches(10, 4, True, **options)


def test_a_global_seed_does_not_change_a_seeded_order():
    tf.random.set_seed(7)
    try:
        assert listed(12, 12, True, 1, epoch=2) == [GOLDEN]
    finally:
        tf.random.set_seed(None)


@pytest.mark.parametrize("seed", range(20))
def test_drawn_pairs_are_distinct_and_as_many_as_there_can_be(seed):
    random = np.random.RandomState(seed)
    labels = random.permutation([0, 0, 1, *random.randint(4, size=seed)])
    every = [(i, j) for i in range(len(labels)) for j in range(i)]
    alike = sum(labels[i] == labels[j] for i, j in every)
    same, different = pair_drawing.draw(labels, 15, random)
    assert len(same) == len(different) == min(15, alike, len(every) - alike)
    assert len({frozenset(x) for x in (*same, *different) if x[0] != x[1]}) == 2 * len(same)
    assert not np.diff(labels[same]).any() and np.diff(labels[different]).all()
