"""Series as the page holds them: compressed, and thinned only where they would not fit."""

import base64
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepwatch.cli import series as limits
from stepwatch.cli.series import Series, StoredSeries, join

STEPS_AROUND = 50
_RADII = (STEPS_AROUND, 10, 2)
_GAP_INTERVALS = 5
_MOST_IN_FLOAT64 = 10_000
_FEWEST_KEPT = 100
_FLOAT32 = np.finfo(np.float32)
_Piece = tuple[Series, np.ndarray]  # With a mark on each value that ends a gap.


class Focus(NamedTuple):
    """The sorted steps of a run's findings, unless too many, and those that the page lists."""

    steps: np.ndarray | None
    listed: np.ndarray


class Source(NamedTuple):
    series: StoredSeries
    focus: Focus


class Packed(NamedTuple):
    """`fields` tell data.js how to read `text`."""

    text: str
    fields: dict[str, Any]


def pack_within(sources: Sequence[Source], characters: int) -> list[Packed]:
    """Keep as many values as fit. How well they compress shows only by trying."""
    sizes = [min(source.series.size, limits.MOST_VALUES) for source in sources]
    most = max(sizes, default=0)
    if sum(sizes) > 2 * characters:  # Too many to try them all.
        most = _fair_share(sizes, characters // 2)
    packed = [_pack(source, most) for source in sources]
    previous = math.inf
    while characters < sum(lengths := [len(each.text) for each in packed]) < previous:
        previous = sum(lengths)
        # Only the dearest series give way, so a count that compresses to nothing stays whole.
        share = _fair_share(lengths, int(0.97 * characters))
        for index, length in enumerate(lengths):
            if length > share:
                allowed = int(0.9 * packed[index].fields["count"] * share / length)
                packed[index] = _pack(sources[index], max(_FEWEST_KEPT, allowed))
    return packed


def _fair_share(sizes: Sequence[int], budget: int) -> int:
    """The most that each may have. A small one leaves its rest to the others."""
    for index, size in enumerate(sorted(sizes)):
        if size > (share := budget // (len(sizes) - index)):
            return max(share, _FEWEST_KEPT)
        budget -= size
    return max(sizes)


def _pack(source: Source, most: int) -> Packed:
    stored, stride, radius = source.series, 1, None
    # Thinning takes several passes, and a short series need be read only once.
    read = stored.pieces if stored.size > limits.MOST_VALUES else [*stored.pieces()].__iter__
    every = _usual([_usual(np.diff(piece.steps)) for piece in read()])
    if stored.size > most:
        stride, radius, pieces = _thin(lambda: _with_gaps(read(), every), source, most)
    else:
        pieces = list(_with_gaps(read(), every))
    series, gaps = join(each for each, _ in pieces), np.concatenate([each for _, each in pieces])
    intervals = np.diff(series.steps, prepend=series.steps[0])
    arrays = [
        intervals.astype("<f8" if intervals.max() >= 2**32 else _unsigned(intervals.max())),
        series.values.astype("<f4" if _fits_float32(series.values) else "<f8"),
        gaps.astype("u1"),
    ]
    # All first bytes come first, and so on, because bytes of one place compress better.
    planes = b"".join(each.view("u1").reshape(len(each), -1).T.tobytes() for each in arrays)
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)  # As small as the default, and far faster.
    text = base64.b64encode(compressor.compress(planes) + compressor.flush()).decode()
    types = [each.dtype.str[1:] for each in arrays]
    fields = {"first": int(series.steps[0]), "count": len(gaps), "types": types, "every": every}
    return Packed(text, fields | {"stride": stride, "radius": radius})


def _unsigned(largest: int) -> np.dtype:
    return np.min_scalar_type(largest).newbyteorder("<")


def _usual(intervals: np.ndarray | list[int]) -> int:
    return int(np.quantile(intervals, 0.5, method="lower")) if len(intervals) else 1


def _with_gaps(pieces: Iterable[Series], every: int) -> Iterator[_Piece]:
    """Mark the values that end a far longer interval than the usual one."""
    before = np.empty(0, np.int64)
    for piece in pieces:
        steps = np.append(before, piece.steps)
        intervals = np.diff(steps)
        is_gap = intervals > _GAP_INTERVALS * every
        # Three equal intervals in a row are another schedule, as after a resume.
        if len(intervals) >= 3 and is_gap.any():
            is_third = (intervals[2:] == intervals[1:-1]) & (intervals[2:] == intervals[:-2])
            is_gap &= np.convolve(is_third, [1, 1, 1]) == 0
        yield piece, np.append(False, is_gap)[len(before) :]
        before = steps[-3:]


def _thin(
    read: Callable[[], Iterator[_Piece]], source: Source, most: int
) -> tuple[int, int | None, list[_Piece]]:
    """Return the stride, the radius that all findings get, and what is kept.

    What is near a finding stays whole, and so do zeros, NaNs and the ends of gaps, room allowing.
    """
    focus = source.focus

    def whole(piece: Series, radius: int | None, with_odd: bool) -> np.ndarray:
        keep = _is_near(piece.steps, focus.listed, STEPS_AROUND)
        if radius and focus.steps is not None:
            keep |= _is_near(piece.steps, focus.steps, radius)
        return keep | (piece.values == 0) | ~np.isfinite(piece.values) if with_odd else keep

    def fits(radius: int | None, with_odd: bool) -> bool:
        return sum(whole(piece, radius, with_odd).sum() for piece, _ in read()) <= most // 2

    radius = next((each for each in _RADII if focus.steps is not None and fits(each, False)), None)
    with_odd = fits(radius, True)
    with_gaps = 2 * sum(gaps.sum() for _, gaps in read()) <= most // 4

    def marked() -> Iterator[tuple[Series, np.ndarray, np.ndarray]]:
        for piece, gaps in read():
            yield (
                piece,
                gaps,
                whole(piece, radius, with_odd) | (gaps | np.roll(gaps, -1)) & with_gaps,
            )

    room = max(most - sum(keep.sum() for *_, keep in marked()), most // 4)
    stride, kept = max(3, math.ceil(2 * source.series.size / room)), []
    for piece, gaps, keep in marked():
        keep |= _outstanding(piece.values, stride)
        kept.append((piece.pick(keep), np.diff(gaps.cumsum()[keep], prepend=0) > 0))
    return stride, radius, kept


def _is_near(steps: np.ndarray, focus: np.ndarray, radius: int) -> np.ndarray:
    return np.searchsorted(focus, steps - radius) < np.searchsorted(focus, steps + radius, "right")


def _outstanding(values: np.ndarray, stride: int) -> np.ndarray:
    """Mark both ends, and each stride's lowest, highest and first non-finite value."""
    keep = np.zeros(len(values), bool)
    keep[[0, -1]] = True
    rows = np.pad(values, (0, -len(values) % stride), "edge").reshape(-1, stride)
    finite = np.isfinite(rows)
    starts = np.arange(0, len(values), stride)
    keep[starts + np.where(finite, rows, np.inf).argmin(1)] = True
    keep[starts + np.where(finite, rows, -np.inf).argmax(1)] = True
    keep[(starts + finite.argmin(1))[~finite.all(1)]] = True
    return keep


def _fits_float32(values: np.ndarray) -> bool:
    """Seven digits halve a long series. A large count needs all of its own."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    if len(sizes) <= _MOST_IN_FLOAT64 or (sizes.max() > 2**24 and (sizes == sizes.round()).all()):
        return False
    return bool(_FLOAT32.tiny <= sizes.min() and sizes.max() <= _FLOAT32.max)
