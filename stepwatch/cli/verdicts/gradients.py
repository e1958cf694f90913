"""Verdicts on gradient norms, overall and by layer."""

import heapq
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from stepwatch.cli.keys import layer_of_gradient_norm
from stepwatch.cli.series import StoredSeries
from stepwatch.cli.text import listing, natural_order, plural
from stepwatch.cli.verdicts.evidence import Evidence, is_converged, level, opening
from stepwatch.cli.verdicts.scans import Stretch, stretches, turning_step
from stepwatch.cli.verdicts.verdict import Verdict
from stepwatch.curves.instability import SHORTEST_SPAN

_FEWEST = 3
_NOTHING = 1e-10  # Far under Adam's epsilon.
_SHARE = 1e-6  # Of the whole model's first norms.
_EXPLOSION, _LARGE, _LAYER_GROWTH = 100, 10, 10
_MOST_PAUSES, _FLICKER = 3, 0.05
_REVIVE = (
    "Look for dead or saturated activations, a detached tensor, a loss that is masked away, or "
    "fp16 without a loss scale. Check the initialization."
)
_TAME = (
    "Lower the learning rate or lengthen the warm-up, clip the gradients, and check the "
    "normalization of the first layer to grow."
)


class _Stretch(NamedTuple):
    """The steps in which a key was beyond `bound`. It `lasts` if they reach the end."""

    first: int
    last: int
    lasts: bool
    bound: float

    def __str__(self) -> str:
        return f"from step {self.first} to {'the end, at ' * self.lasts}step {self.last}"


def vanishing(evidence: Evidence) -> Iterator[Verdict]:
    evidence.finite(evidence.norm_key, "gradient norm", _FEWEST)
    norm = evidence.series[str(evidence.norm_key)]
    if not _has_converged(evidence) and (stretch := _collapse(norm, _floor(evidence))):
        yield _vanished(evidence, evidence.norm_key, stretch, "", _collapsed_layers(evidence))


def exploding(evidence: Evidence) -> Iterator[Verdict]:
    evidence.finite(evidence.norm_key, "gradient norm", 2 * _FEWEST)
    if stretch := _explosion(evidence.series[str(evidence.norm_key)]):
        yield _exploded(evidence, evidence.norm_key, stretch, "")


def by_layer(evidence: Evidence) -> Iterator[Verdict]:
    """What the overall norm does not show."""
    keys = _layer_keys(evidence)
    fullest = evidence.fullest(keys)
    evidence.finite(fullest, "gradient norms of layers, such as grad/l2/<layer>", _FEWEST)
    norm = evidence.series[evidence.norm_key] if evidence.norm_key else None

    told = _explosion(norm) if norm else None
    if not (told and told.lasts) and (risen := _in_layers(evidence, _explosion)):
        key = _worst(risen)
        if risen[key].lasts or not told:
            yield _exploded(evidence, key, risen[key], f" in {layer_of_gradient_norm(key)}")

    told = _collapse(norm, _floor(evidence)) if norm else None
    if (told and told.lasts) or _has_converged(evidence):
        return
    collapsed = _collapsed_layers(evidence)
    idle = [key for key in collapsed if not evidence.series[key].finite().values.any()]
    if idle and len(idle) < len(keys):
        yield Verdict(
            "note",
            f"No gradient in {plural(len(idle), 'layer')}",
            f"Every value of {listing(idle, most=3)} is 0.",
            "That is right for a frozen layer. Otherwise look for a detached tensor.",
            key=idle[0],
        )
        collapsed = {key: each for key, each in collapsed.items() if key not in idle}
    if collapsed and (collapsed[key := _worst(collapsed)].lasts or not told):
        alike = {k: each for k, each in collapsed.items() if each.lasts == collapsed[key].lasts}
        where = f"{len(alike)} of {len(keys)} layers" if alike.keys() - {key} else None
        yield _vanished(
            evidence, key, alike[key], f" in {where or layer_of_gradient_norm(key)}", alike
        )


def _vanished(
    evidence: Evidence, key: str | None, stretch: _Stretch, where: str, layers: dict[str, _Stretch]
) -> Verdict:
    layers = {k: each for k, each in layers.items() if each.last >= stretch.first}
    highest, count, total = 0.0, 0, 0
    for steps, values in evidence.series[str(key)].finite_pieces():
        values = values[(stretch.first <= steps) & (steps <= stretch.last)]
        low = values[values <= stretch.bound]
        highest, count, total = low.max(initial=highest), count + len(low), total + len(values)
    size = f"at most {highest:.2g}" if highest else "exactly 0"
    share = f" in {count} of {total} rows" * (count < total)
    return Verdict(
        "fault" if stretch.lasts else "warning",
        f"Gradients vanish{where} from step {stretch.first}",
        f"{key} is {size}{share} {stretch}.{_name_first(layers)}",
        _REVIVE,
        sorted({stretch.first, stretch.last, *(each.first for each in layers.values())}),
        key,
    )


def _exploded(evidence: Evidence, key: str | None, stretch: _Stretch, where: str) -> Verdict:
    def growth(layer: StoredSeries) -> _Stretch | None:
        bound = _LAYER_GROWTH * _usual(layer.finite().values)
        for each in stretches(layer.finite_pieces(), lambda x: x > bound) if bound else ():
            if each.first <= stretch.last and each.last >= stretch.first:
                return _Stretch(each.first, each.last, each.lasts, bound)
        return None

    grown, values = _in_layers(evidence, growth), evidence.finite(key, "norm", 1).values
    return Verdict(
        "fault" if stretch.lasts else "warning",
        f"Gradients explode{where} from step {stretch.first}",
        f"{key} was around {_usual(values):.4g}. It is over {stretch.bound:.4g} {stretch}, and "
        f"reaches {values.max():.4g}.{_name_first(grown)}",
        _TAME,
        sorted({stretch.first, *(each.first for each in grown.values())}),
        key,
    )


def _usual(values: np.ndarray) -> float:
    """A norm often starts high. One that has converged to almost 0 may wobble by decades."""
    first = opening(values)
    return first and min(first, max(level(values[: len(values) // 2 + 1]), first / _LARGE))


def _explosion(norm: StoredSeries) -> _Stretch | None:
    # A norm that starts tiny, as behind a layer of zeros, rightly grows by decades.
    bound = max(_EXPLOSION * _usual(norm.finite().values), _LARGE)
    return _longest(_foremost(stretches(norm.finite_pieces(), lambda x: x > bound)), bound)


def _collapse(norm: StoredSeries, floor: float) -> _Stretch | None:
    found = _foremost(stretches(norm.finite_pieces(), lambda x: x <= floor))
    if len(found) > _MOST_PAUSES:  # As an expert or a task's head, which not every step uses.
        second = sorted(each.size for each in found)[-2]
        found = [each for each in found if each.size > SHORTEST_SPAN * second]
        if not any(each.lasts for each in found) and (dead := _flickers(norm, floor)):
            return dead
    # Behind a layer that starts at zero, as in LoRA, gradients begin late.
    return _longest([each for each in found if each.lasts or not each.opens], floor)


def _flickers(norm: StoredSeries, floor: float) -> _Stretch | None:
    """Dead units fire for a rare input. Unlike a rare expert, they began with every step."""
    steps, values = norm.finite()
    is_alive = values > floor
    if not is_alive[:SHORTEST_SPAN].all() or is_alive[len(values) // 2 :].mean() > _FLICKER:
        return None
    first = turning_step(norm.finite_pieces(), lambda x: np.where(x > floor, -1, 1))
    return _Stretch(first, int(steps[-1]), True, floor)


def _foremost(found: Iterator[Stretch]) -> list[Stretch]:
    """The stretch that lasts to the end, and then the few longest."""
    return heapq.nlargest(_MOST_PAUSES + 1, found, key=lambda each: (each.lasts, each.size))


def _longest(foremost: list[Stretch], bound: float) -> _Stretch | None:
    """The stretch that lasts to the end, or else the longest, if it is more than a blip."""
    for each in foremost:
        if each.size >= (_FEWEST if each.lasts else SHORTEST_SPAN):
            return _Stretch(each.first, each.last, each.lasts, bound)
    return None


def _floor(evidence: Evidence) -> float:
    """At or under this, a gradient has vanished."""
    keys = [evidence.norm_key] if evidence.norm_key else _layer_keys(evidence)
    norms = (_usual(evidence.series[key].finite().values) for key in keys)
    return max(_NOTHING, _SHARE * max(norms, default=0))


def _has_converged(evidence: Evidence) -> bool:
    """Gradients rightly vanish with the loss, but not with one that drops to 0 at once."""
    if evidence.loss_key is None:
        return False
    values = np.trim_zeros(evidence.series[evidence.loss_key].finite().values, "b")
    return len(values) > 0 and is_converged(values)


def _layer_keys(evidence: Evidence) -> list[str]:
    return sorted(filter(layer_of_gradient_norm, evidence.series), key=natural_order)


def _in_layers(
    evidence: Evidence, find: Callable[[StoredSeries], _Stretch | None]
) -> dict[str, _Stretch]:
    layers = ((key, evidence.series[key]) for key in _layer_keys(evidence))
    return {key: found for key, layer in layers if layer.finite_size and (found := find(layer))}


def _collapsed_layers(evidence: Evidence) -> dict[str, _Stretch]:
    """A bias before a norm or a softmax has no gradient in any model, so biases are left out."""
    floor = _floor(evidence)
    found = _in_layers(evidence, lambda layer: _collapse(layer, floor))
    return {key: each for key, each in found.items() if not key.endswith("bias")}


def _worst(layers: dict[str, _Stretch]) -> str:
    return min(layers, key=lambda key: (not layers[key].lasts, layers[key].first))


def _name_first(layers: dict[str, _Stretch]) -> str:
    if not layers:
        return ""
    step = min(each.first for each in layers.values())
    names = [layer_of_gradient_norm(key) for key, each in layers.items() if each.first == step]
    return f" First in {listing(names, most=3)}, at step {step}."
