"""Series as the page holds them: compressed, and thinned only where they would not fit."""

import base64
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepwatch.cli.series import Series

STEPS_AROUND = 50
_RADII = (STEPS_AROUND, 10, 2)
_GAP_INTERVALS = 5
_MOST_IN_FLOAT64 = 10_000
_FEWEST_KEPT = 100
_FLOAT32 = np.finfo(np.float32)


class Focus(NamedTuple):
    """The sorted steps of a run's findings, and those of them that the page lists."""

    steps: np.ndarray
    listed: np.ndarray


class Source(NamedTuple):
    """A series of `size` values, which is in memory only while it is packed."""

    read: Callable[[], Series]
    size: int
    focus: Focus


class Packed(NamedTuple):
    """`fields` tell data.js how to read `text`."""

    text: str
    fields: dict[str, Any]


def pack_within(sources: Sequence[Source], characters: int) -> list[Packed]:
    """Keep as many values as fit. How well they compress shows only by trying."""
    most = max((source.size for source in sources), default=0)
    if sum(source.size for source in sources) > 2 * characters:  # Too many to try them all.
        most = _fair_share([source.size for source in sources], characters // 2)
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
    series, stride, radius = source.read(), 1, None
    every, gaps = _find_gaps(series.steps)
    if source.size > most:
        keep, radius = _whole_parts(series, source.focus, most // 2)
        if 2 * gaps.sum() <= most // 4:
            keep |= gaps | np.roll(gaps, -1)
        stride = max(3, math.ceil(2 * source.size / max(most - keep.sum(), most // 4)))
        keep |= _outstanding(series.values, stride)
        series, gaps = series.pick(keep), np.diff(gaps.cumsum()[keep], prepend=0) > 0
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


def _find_gaps(steps: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the usual interval, and mark the values that end a far longer one."""
    intervals = np.diff(steps)
    every = int(np.quantile(intervals, 0.5, method="lower")) if len(intervals) else 1
    is_gap = intervals > _GAP_INTERVALS * every
    # Three equal intervals in a row are another schedule, as after a resume with other settings.
    if len(intervals) >= 3:
        is_third = (intervals[2:] == intervals[1:-1]) & (intervals[2:] == intervals[:-2])
        is_gap &= np.convolve(is_third, [1, 1, 1]) == 0
    return every, np.append(False, is_gap)


def _whole_parts(series: Series, focus: Focus, most: int) -> tuple[np.ndarray, int | None]:
    """Mark what is near a finding, and zeros and NaNs. The radius is one that all findings get."""
    keep, radius = _is_near(series.steps, focus.listed, STEPS_AROUND), None
    for each in _RADII:
        if (wider := keep | _is_near(series.steps, focus.steps, each)).sum() <= most:
            keep, radius = wider, each
            break
    wider = keep | (series.values == 0) | ~np.isfinite(series.values)
    return wider if wider.sum() <= most else keep, radius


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
