"""Random ops."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.data.synthetic import coin_flip
from tf_flowext._src.ops.sampling import (
    bernoulli,
    gen_seed,
    generate_random_batch_permutation_indices,
    shuffle,
)

CoinFlip = coin_flip

__all__ = [
    "CoinFlip",
    "bernoulli",
    "coin_flip",
    "gen_seed",
    "generate_random_batch_permutation_indices",
    "shuffle",
]
__getattr__ = _fallback(__name__, __all__)
