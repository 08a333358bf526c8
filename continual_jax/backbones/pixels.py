"""The one place that decides the scale of pixels, and refuses images on a scale that a model cannot take."""

import math
from typing import Any, NamedTuple

import numpy as np

from continual_jax.numerics import Array

# Images that stay below this run from 0 to 1, with room for noise and ringing. Bytes have the same room.
_UNIT, _BYTE = 2.0, 300.0
# From this many images on, their brightness says more about their scale than about what they show.
_MANY = 8
# How many times brighter or dimmer than the first images a few images may be, and many.
_FEW_APART, _MANY_APART = 32, 8


class Spread(NamedTuple):
    """The typical least and greatest value of `count` images. Blank ones tell nothing, and are left out."""

    low: Any
    high: Any
    count: Any

    @classmethod
    def of(cls, x: np.ndarray, share: float = 0.5) -> "Spread":
        """`share` of the images stay within each end, so a stray pixel has no effect."""
        lows, highs = (end((1, 2, 3)).astype(np.float64) for end in (x.min, x.max))
        if not (varied := lows < highs).any():
            return cls(float(np.min(lows)), float(np.max(highs)), 0)
        return cls(np.quantile(lows[varied], 1 - share), np.quantile(highs[varied], share), varied.sum())

    @property
    def kind(self) -> str:
        # A standardised image with a dark background dips a little below 0, and peaks at a few deviations.
        if self.low < -max(0.4 * self.high, 0.25) or (self.low < -self.high / 20 and 1.5 < self.high < 32):
            return "signed"
        return "unit" if self.high <= _UNIT else "byte" if self.high <= _BYTE else "deep"

    @property
    def within_one(self) -> bool:
        return bool(max(-self.low, self.high) <= 1.05)


class PixelScale(NamedTuple):
    """Pixels become `(x - black) / white`, where `white` depends on their type.

    Attributes:
      whites: for `uint8`, for `uint16`, and for other types. 0 there means 1 or 255, image by image.
      black: 0, unless the first images were signed.
      first: the spread of those images, or NaN if nothing is to be checked.
      native: the place in `whites` of their type.
    """

    whites: Array
    black: Array
    first: Spread
    native: Array

    @classmethod
    def fit(cls, x: np.ndarray, white: float | None, stretch: bool) -> "PixelScale":
        """`white` overrides the choice. Without `stretch`, an unusual scale is left as it is."""
        first, wide, native, black = Spread.of(x), Spread.of(x, 0.95), _place(x), 0.0
        kind = "signed" if first.kind == "signed" else wide._replace(low=0).kind
        own = {"unit": 1.0, "byte": 255.0}.get(kind, 1.0)
        if stretch and kind == "signed":
            black, own = wide.low, wide.high - wide.low or 1
        elif stretch and kind == "deep":
            own = 2 ** math.ceil(math.log2(wide.high + 1)) - 1
        whites = [255, 65535, 0 if native == 0 else own]
        if native == 1:
            whites[1:] = [own if stretch and first.count else 65535] * 2
        if white or not first.count:
            whites, black, first = [white] * 3 if white else whites, 0.0, Spread(np.nan, np.nan, 0)
        return cls(np.array(whites, np.float32), np.array(black, np.float32), first, np.array(native))

    def apply(self, x: Any) -> Array:
        """Brings images to about the range 0 to 1. It is traceable."""
        white = self.whites[_place(x)]
        if _place(x) == 2:
            guess = 1 + 254 * (x.max((1, 2, 3), keepdims=True) > _UNIT)
            white = (white + (white == 0) * guess).astype(np.float32)
        return (x - self.black) / white

    def check(self, x: np.ndarray) -> None:
        """Raises a `ValueError`, naming both ranges, if `x` would not end on the first images' scale."""
        if np.isnan(self.first.high) or _place(x) == self.native == 0:
            return
        given = Spread.of(x)
        if given.count and not (self._suits_signed if self.first.kind == "signed" else self._suits)(x, given):
            raise ValueError(
                f"the model's first images ran from about {self.first.low:.4g} to {self.first.high:.4g}, but "
                f"these ({x.dtype}) run from {given.low:.4g} to {given.high:.4g}: scale them alike, or train "
                "with backbone.white set to the value of white, which turns this check off"
            )

    def _suits(self, x: np.ndarray, given: Spread) -> bool:
        first, place, whites = self.first, _place(x), np.asarray(self.whites)
        own, white = whites[self.native], whites[place] or (1 if given.high <= _UNIT else 255)
        # An integer type converts between the usual scales, and so does a model that has seen only bytes.
        converted = place != self.native and (place < 2 or self.native == 0)
        if given.kind == "signed" or (converted and own not in (1, 255, 65535)):
            return False
        # Floats on another scale are told by their kind, though a dark deep image may pass for bytes.
        dark = first.kind == "deep" and given.high > own / 16
        if place == 2 and not converted and given.kind != first.kind and not dark:
            return False
        apart = _MANY_APART if min(first.count, given.count) >= _MANY else _FEW_APART
        return not first.count or bool(1 / apart < given.high / white / (first.high / own) < apart)

    def _suits_signed(self, x: np.ndarray, given: Spread) -> bool:
        first, many = self.first, given.count >= _MANY
        if x.min() >= 0 and (
            many or x.min() == 0 or x.dtype.kind == "u" or (given.within_one and not first.within_one)
        ):
            return False
        if first.within_one != given.within_one and (first.within_one or many):
            return bool(max(-given.low, given.high, -first.low, first.high) < 1.5)
        return bool(
            1 / (_MANY_APART if many else _FEW_APART)
            < (given.high - given.low) / (first.high - first.low)
            < 4
        )


def _place(x: Any) -> int:
    return {"uint8": 0, "uint16": 1}.get(x.dtype.name, 2)
