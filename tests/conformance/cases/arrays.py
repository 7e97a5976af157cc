"""Sources, and the ops that pick or move elements."""

import numpy as np

import tf_flowext as flow
from tests.conformance.registry import case, elsewhere, floats, integers

X = floats(3, 4, 5)
MASK = integers(4, 5, low=-1, high=2, dtype=np.int8)

elsewhere("ops/test_sources.py", "constant", "constant_scalar", "zeros", "ones", "range")
case("constant_like", lambda x: np.full_like(x, 2.5), X, value=2.5, constant=[0])
case("zeros_like", np.zeros_like, MASK)
case("ones_like", lambda x: np.ones(x.shape, np.int64), X, dtype=flow.int64)
case(
    "one_hot",
    lambda i: np.where(i[:, None] == np.arange(5)[:, None], 7, -1).astype(np.int8),
    integers(3, 4),
    depth=5,
    on_value=7,
    off_value=-1,
    axis=1,
    dtype=flow.int8,
)
case("elem_cnt", lambda x: np.int32([60]), X)
case("math.reduced_shape_elem_cnt", lambda x: np.int64([15]), X, axis=[0, -1], dtype=flow.int64)
case("cast_to_static_shape", lambda x: x, X)

case("gather", lambda x, i: x[i], floats(7, 2), integers(3, 4, high=7))
case("gather", lambda x, i: x[i], floats(7), integers(4, high=7, dtype=np.int64))
case("gather", lambda x, i: x[:, :, i], X, integers(3, 2), axis=-1)
case(
    "gather",
    lambda x, i: np.stack([rows[own] for rows, own in zip(x, i, strict=True)]),
    X,
    integers(3, 6, high=4),
    batch_dims=1,
)
for dim, index in ((0, integers(6, 4, 5, high=3)), (2, integers(3, 4, 2))):
    case(
        "dim_gather",
        lambda x, i, dim=dim: np.take_along_axis(x, i, dim),
        X,
        index,
        call=lambda op, x, i, dim=dim: op(x, dim, i),
    )
case("gather_nd", lambda x, i: x[i[..., 0], i[..., 1]], X, integers(3, 4, 2, high=3))

case("where", np.where, MASK, floats(3, 1, 5), floats(4, 1))
case("masked_fill", lambda x, m: np.where(m, -3, x), X, MASK, value=-3)
case("argwhere", lambda x: np.argwhere(x).astype(np.int64), MASK, dtype=flow.int64)
case("nonzero", lambda x: np.int32(np.nonzero(x)), MASK)

CUTS = [(None, None, -1), (1, None, 2), (-5, 4, 3)]
CUT = np.s_[::-1, 1::2, -5:4:3]


def replaced(x, key, new):
    result = x.copy()
    result[key] = new
    return result


def added(x, key, new):
    result = x.copy()
    np.add.at(result, key, new)
    return result


case("sync_dynamic_resize", lambda x, size: x[:2], X, np.int32([2]))
case("slice", lambda x: x[1:3, :, -2:], X, begin=[1, None, -2], size=[2, -1, 2])
case("slice_v2", lambda x: x[CUT], X, slice_tup_list=CUTS)
case("experimental.logical_slice", lambda x: x[CUT], X, slice_tup_list=CUTS)
case("slice_update", lambda x, u: replaced(x, CUT, u), X, floats(3, 2, 2), slice_tup_list=CUTS)
case("reverse", lambda x: x[::-1, :, ::-1], X, axis=[0, -1])
elsewhere("ops/test_slicing.py", "experimental.logical_slice_assign")

PLACES, ROWS = np.int32([[2, 1], [0, 3], [2, 1], [1, 0]]), floats(4, 5)
case("scatter_nd", lambda i, u: added(0 * X, tuple(i.T), u), PLACES, ROWS, shape=X.shape)
case("tensor_scatter_nd_add", lambda x, i, u: added(x, tuple(i.T), u), X, PLACES, ROWS)
case("tensor_scatter_nd_update", lambda x, i, u: replaced(x, tuple(i.T), u), X, PLACES, ROWS)
case(
    "unsorted_segment_sum",
    lambda x, i: np.einsum("ajk,jks->as", x, np.eye(6)[i]),
    X,
    integers(4, 5, high=6),
    num_segments=6,
    axis=1,
)
case(
    "unsorted_segment_sum_like",
    lambda x, i, like: x @ np.eye(7)[i],
    X,
    integers(5, high=7),
    floats(3, 4, 7),
    axis=2,
    constant=[2],
)
case(
    "unsorted_batch_segment_sum",
    lambda x, i: np.einsum("bjk,bjs->bsk", x, np.eye(6)[i]),
    X,
    integers(3, 4, high=6),
    num_segments=6,
)

case(
    "experimental.unique_with_counts",
    lambda x: (np.int64([7, -2, 4, 0, 0]), *map(np.int32, ([0, 1, 0, 2, 0], [3, 1, 1, 0, 0], [3]))),
    np.int64([7, -2, 7, 4, 7]),
)
case(
    "experimental.indexed_slices_reduce_sum",
    lambda i, x: (np.int32([9, 2, 0, 0]), added(0 * x, [0, 1, 0, 1], x), np.int64([2])),
    np.int32([9, 2, 9, 2]),
    ROWS,
)
FLAWED = np.array([[1, np.inf, 0], [np.nan, -np.inf, 2]])
case("count_not_finite", lambda x: np.int64([3]), FLAWED)
case(
    "multi_count_not_finite",
    lambda *xs: np.int64([6]),
    FLAWED,
    X,
    FLAWED.T,
    call=lambda op, *xs: op(xs),
)
case("experimental.square_sum", lambda x: np.sum(x * x).reshape(1), X)

TIES = integers(3, 4, 8, low=-2, high=2)
case("sort", lambda x: np.sort(x, 1), X, axis=1)
case("sort", lambda x: -np.sort(-x), floats(6), direction="DESCENDING")
case("argsort", lambda x: np.int32(np.argsort(x, kind="stable")), TIES)
case("math.top_k", lambda x: np.int32(np.argsort(-x, kind="stable")[..., :3]), TIES, k=3)
case("math.argmax", lambda x: np.int32(x.argmax(-1)), TIES)
case("math.argmax", lambda x: np.int32(x.argmax(0)), X, axis=0)
case(
    "in_top_k",
    lambda i, x: np.int8((x > x[np.arange(8), i][:, None]).sum(1) < 3),
    integers(8, high=6),
    floats(8, 6),
    k=3,
)

case(
    "broadcast_like",
    lambda x, like: x[:, None] + 0 * X,
    floats(3, 5),
    X,
    broadcast_axes=[1],
    constant=[1],
)
case("broadcast_like", lambda x, like: x + 0 * X, floats(4, 1), X, constant=[1])
case(
    "broadcast_to_compatible_with",
    lambda x, a, b: x + 0 * X,
    floats(4, 1),
    integers(3, 1, 1),
    integers(5),
    call=lambda op, x, *others: op(x, others),
)
case("expand", lambda x: np.tile(x, (2, 1, 4, 1)), floats(3, 1, 5), expand_size=[2, -1, 4, 5])
for offset in (-2, 1):
    case("diag", lambda x, k=offset: np.diag(x, k), floats(3), diagonal=offset)
    case("diag", lambda x, k=offset: np.diag(x, k), ROWS, diagonal=offset)

IMAGES, SIDES = floats(3, 4, 3, 5), [(0, 0), (0, 0), (0, 2), (3, 1)]
PAIRS = [(1, 0), (0, 0), (2, 3)]
case("pad", lambda x: np.pad(x, PAIRS, constant_values=1.5), X, paddings=PAIRS, constant_value=1.5)
case(
    "constant_pad2d",
    lambda x: np.pad(x, SIDES, constant_values=-1),
    IMAGES,
    padding=(3, 1, 0, 2),
    constant_value=-1,
)
case("zero_pad2d", lambda x: np.pad(x, [(0, 0), (0, 0), (4, 4), (4, 4)]), IMAGES, padding=4)
case("reflection_pad2d", lambda x: np.pad(x, SIDES, "reflect"), IMAGES, padding=(3, 1, 0, 2))
case("replication_pad2d", lambda x: np.pad(x, SIDES, "edge"), IMAGES, padding=(3, 1, 0, 2))
for kind, layout, pairs in (
    ("SAME_LOWER", "NCHW", [(0, 0), (0, 0), (1, 0), (2, 2)]),
    ("SAME_UPPER", "NHWC", [(0, 0), (0, 1), (2, 2), (0, 0)]),
):
    case(
        "same_padding",
        lambda x, pairs=pairs: np.pad(x, pairs),
        IMAGES,
        call=lambda op, x, kind=kind, layout=layout: op(x, kind, layout, (2, 3), (1, 2), (1, 2)),
    )


def resampled(x, axis, places):
    """Linear interpolation at `places`, which holds the ends."""
    return np.apply_along_axis(lambda line: np.interp(places, range(len(line)), line), axis, x)


case("layers.upsample_2d", lambda x: x.repeat(2, 2).repeat(3, 3), IMAGES, size=(2, 3))
case(
    "layers.upsample_2d",
    lambda x: x[:, [0, 1, 1, 2, 3, 3]][:, :, [0, 1, 1, 2]],
    IMAGES,
    size=1.5,
    data_format="NHWC",
)
case(
    "layers.upsample_2d",
    lambda x: resampled(resampled(x, 2, np.arange(0.5, 7) / 2.5 - 0.5), 3, np.array([0.5, 2.5])),
    IMAGES,
    size=(2.5, 0.5),
    interpolation="bilinear",
)
case(
    "layers.upsample_2d",
    lambda x: resampled(resampled(x, 2, np.linspace(0, 2, 6)), 3, np.linspace(0, 4, 10)),
    IMAGES,
    align_corners=True,
    interpolation="bilinear",
)


def shuffled(x, down, across):
    batch, depth, height, width = x.shape
    result = np.empty((batch, depth // (down * across), height * down, width * across))
    for i, j in np.ndindex(down, across):
        result[:, :, i::down, j::across] = x[:, i * across + j :: down * across]
    return result


case("nn.PixelShuffle", lambda x: shuffled(x, 2, 2), IMAGES, upscale_factor=2)
case(
    "nn.PixelShufflev2",
    lambda x: shuffled(x, 2, 3),
    floats(3, 12, 2, 3),
    h_upscale_factor=2,
    w_upscale_factor=3,
)

case("random.bernoulli", lambda x: np.int8(x), np.float64(MASK > 0), dtype=flow.int8)
elsewhere(
    "ops/test_sampling.py",
    "random.shuffle",
    "random.generate_random_batch_permutation_indices",
    "random.gen_seed",
)
