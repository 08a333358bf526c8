"""When an estimator refits. It goes by counts of samples alone, so predicting has no effect on learning."""

import math
from collections.abc import Iterator

from continual_jax.anytime import Refit
from gkde_jax.config import PoolConfig

# After each refit the correctors learn whom to trust afresh, from this many samples that it leaves out.
_WARM_UP = 128


def most_waiting(config: PoolConfig, multiple: int = 1) -> int:
    """The most samples that a fit is behind by, rounded up."""
    return -(-(config.refit_every + _WARM_UP * config.correctors) // multiple) * multiple


def refits(config: PoolConfig, learned: int) -> Iterator[Refit]:
    """Every refit after `learned` samples, counted from there."""
    count = min(learned, config.refit_each_until)
    while True:
        gap = 1 if count < config.refit_each_until else math.ceil(count * config.refit_growth)
        if gap >= config.refit_every:
            count += max(learned - count, 0) // config.refit_every * config.refit_every
        count += min(max(gap, 1), config.refit_every)
        if count > learned:
            yield Refit(count - learned + min(count // 2, _WARM_UP) * config.correctors, count - learned)
