"""How evenly one mixture-of-experts router spreads its tokens."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwatch.compat.tensors import widen
from stepwatch.metrics.accumulator import Accumulator
from stepwatch.metrics.pieces import fit_mask

# Those that depend on the shares alone, and so have a pooled form.
_OF_SHARES = (
    *("balance_loss", "choice_imbalance", "score_imbalance", "coupling", "alignment"),
    *("choice_max_over_mean", "dispatch_imbalance", "dispatch_max_over_mean"),
    *("inactive_fraction", "dispatch_distance"),
)
_OF_BIAS = (
    *(f"bias_{name}" for name in ("mean", "std", "range", "absmax")),
    *(f"bias_{share}_correlation" for share in ("score", "choice", "dispatch")),
)
_MEANS = (*_OF_SHARES, "dispatch_overlap", "boundary_margin", *_OF_BIAS)
_POOLED = tuple(f"{name}_pooled" for name in _OF_SHARES)
VALUES = (*_MEANS, *_POOLED, "balance_loss_max", "balance_loss_gap")

_SCORE, _CHOICE, _DISPATCH = range(3)
# A vector that varies by less than this share of its size is constant but for rounding.
_FLAT = 1e-12


class _Value(NamedTuple):
    """A value for each sequence, and which of them have one, if not all do."""

    values: Tensor
    defined: Tensor | None = None


class Routing(NamedTuple):
    """What is known so far of one call of a router. It shares no memory with the model.

    Attributes:
        real: [sequences, tokens, 1], false for padding.
        chosen: [sequences, tokens, experts], true for a real token's top-k experts.
        tokens: How many real tokens each sequence has.
        score: P, as [sequences, experts].
        choice: f, likewise.
        dispatch: a, likewise. All zero for a sequence whose tokens were all dropped.
        bias: b, as [experts].
    """

    real: Tensor
    chosen: Tensor
    tokens: Tensor
    score: Tensor
    choice: Tensor
    dispatch: Tensor | None = None
    bias: Tensor | None = None


class RouterStatistics(Accumulator):
    """The values of one router, over all updates and ranks. Those with no input are left out.

    Every method that adds to the state leaves it as it is if `due` is a false tensor.

    Examples:
        >>> router = RouterStatistics(experts=2, top_k=1)
        >>> router.update(torch.tensor([[[0.75, 0.25], [0.75, 0.25]]]))
        >>> router.compute()["balance_loss"].item()
        1.5
    """

    totals: Tensor
    sequences: Tensor
    shares: Tensor
    tokens: Tensor
    negatives: Tensor
    peak: Tensor

    def __init__(self, experts: int, top_k: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 1 <= top_k <= experts:
            raise ValueError(
                f"top_k is {top_k}, and the scores have {experts} experts. Give the scores of all "
                "experts, not only those of the chosen ones."
            )
        self.experts, self.top_k = experts, top_k
        self._add_wide_state("totals", torch.zeros(len(_MEANS)), "sum")
        self._add_wide_state("sequences", torch.zeros(len(_MEANS)), "sum")
        self._add_wide_state("shares", torch.zeros(3, experts), "sum")
        self._add_wide_state("tokens", torch.zeros(3), "sum")
        self._add_wide_state("negatives", torch.zeros(()), "sum")
        self._add_wide_state("peak", torch.full((), -math.inf), "max")

    def update(
        self,
        scores: Tensor,
        mask: Tensor | None = None,
        dispatched: Tensor | None = None,
        bias: Tensor | None = None,
        due: Tensor | None = None,
    ) -> None:
        """Add one call of the router."""
        routing = self.add_scores(scores, mask, due)
        if dispatched is not None:
            routing = self.add_dispatched(routing, dispatched, due)
        if bias is not None:
            self.add_bias(routing, bias, due)

    def add_scores(self, scores: Tensor, mask: Tensor | None, due: Tensor | None) -> Routing:
        """Begin a call with its [sequences, tokens, experts] scores."""
        check_scores(scores)
        if scores.shape[-1] != self.experts:
            raise ValueError(
                f"The scores have {scores.shape[-1]} experts, and earlier ones had {self.experts}."
            )
        scores = scores.detach().to(self.device)
        real = _real_tokens(mask, scores)
        # In the model's dtype, so that ties fall as in its own call of topk.
        best = scores.topk(self.top_k)
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best.indices, True) & real
        wide = widen(scores).masked_fill_(~real, 0)
        mass = wide.sum(-1, keepdim=True)
        normalized = torch.where(real & (mass == 0), 1 / self.experts, wide / mass)
        tokens = real.sum((1, 2), dtype=torch.float64)
        # Ranking scores that are not finite gives choices that mean nothing.
        divisor = torch.where(mass.isfinite().all(1), tokens[:, None], math.nan)
        score = normalized.masked_fill_(~real, 0).sum(1) / divisor
        choice = chosen.sum(1) / (divisor * self.top_k)
        routing = Routing(real, chosen, tokens, score, choice)

        values = _of_scores(score, choice)
        if self.top_k < self.experts:
            lowest, rival = widen(best.values[..., -1]), wide.masked_fill(chosen, 0).amax(-1)
            margins = torch.where(real[..., 0] & (lowest != 0), (lowest - rival) / lowest, 0)
            values["boundary_margin"] = _Value(margins.sum(1) / divisor[:, 0])
        self._average(values, routing, due)
        self._pool(_SCORE, score, tokens, due)
        self._pool(_CHOICE, choice, tokens, due)
        self.negatives.add_(torch.where(_when(wide.lt(0).any(), due), 1, 0))
        losses = torch.where(_when(tokens > 0, due), values["balance_loss"].values, -math.inf)
        self.peak.copy_(torch.cat([losses, self.peak[None]]).amax())
        return routing

    def add_dispatched(self, routing: Routing, dispatched: Tensor, due: Tensor | None) -> Routing:
        """Go on with the call's routing map, which is nonzero where a token went to an expert."""
        if dispatched.shape != routing.chosen.shape:
            raise ValueError(
                f"The routing map has shape {tuple(dispatched.shape)}, and must have that of the "
                f"scores, {tuple(routing.chosen.shape)}. Make one from the experts' indices with "
                "torch.zeros_like(scores).scatter(-1, indices, 1)."
            )
        sent = dispatched.detach().to(self.device).ne(0) & routing.real
        counts = sent.sum(1, dtype=torch.float64)
        dispatch = counts / counts.sum(-1, keepdim=True).clamp(min=1)
        overlap = (sent & routing.chosen).sum((1, 2)) / (routing.tokens * self.top_k)
        overlap = torch.where(routing.choice[:, 0].isnan(), math.nan, overlap)
        routing = routing._replace(dispatch=dispatch)
        values = _of_dispatch(routing.choice, dispatch) | {"dispatch_overlap": _Value(overlap)}
        self._average(values | _of_bias_and_dispatch(routing), routing, due)
        self._pool(_DISPATCH, dispatch, routing.tokens * counts.any(-1), due)
        return routing

    def add_bias(self, routing: Routing, bias: Tensor, due: Tensor | None) -> Routing:
        """Go on with the bias that the call added to the scores."""
        if bias.shape[-1:] != (self.experts,) or bias.numel() != self.experts:
            raise ValueError(
                f"The bias has shape {tuple(bias.shape)}, and must have one value for each "
                f"expert: ({self.experts},)."
            )
        bias = widen(bias).to(self.device).flatten()
        routing = routing._replace(bias=bias)
        values = {
            "bias_mean": _Value(bias.mean()),
            "bias_std": _Value(bias.std(correction=0)),
            "bias_range": _Value(bias.amax() - bias.amin()),
            "bias_absmax": _Value(bias.abs().amax()),
            "bias_score_correlation": _correlation(bias, routing.score),
            "bias_choice_correlation": _correlation(bias, routing.choice),
        }
        self._average(values | _of_bias_and_dispatch(routing), routing, due)
        return routing

    def compute(self) -> dict[str, Tensor]:
        if self.negatives:
            raise ValueError(
                "Some scores are negative, as logits are. Give them after the softmax or sigmoid, "
                "and before any bias is added."
            )
        means = zip(_MEANS, self.totals / self.sequences, self.sequences, strict=True)
        values = {name: mean for name, mean, sequences in means if sequences}
        if not values:
            return {}
        score, choice, dispatch = self.shares / self.tokens.clamp(min=1)[:, None]
        pooled = _of_scores(score, choice)
        if "dispatch_overlap" in values:
            pooled |= _of_dispatch(choice, dispatch)
        for name, (value, defined) in pooled.items():
            if defined is None or defined:
                values[f"{name}_pooled"] = value
        values["balance_loss_max"] = self.peak.clone()
        values["balance_loss_gap"] = values["balance_loss"] - values["balance_loss_pooled"]
        return values

    def has_data(self) -> Tensor:
        return self.tokens[_SCORE] > 0

    def _average(self, values: Mapping[str, _Value], routing: Routing, due: Tensor | None) -> None:
        counted = _when(routing.tokens > 0, due)
        absent = _Value(torch.zeros_like(routing.tokens), torch.zeros_like(counted))
        rows = [values.get(name, absent) for name in _MEANS]
        defined = torch.stack([_when(counted, row.defined) for row in rows])
        table = torch.stack([row.values.expand_as(counted) for row in rows])
        self.totals.add_(torch.where(defined, table, 0).sum(1))
        self.sequences.add_(defined.sum(1))

    def _pool(self, row: int, shares: Tensor, tokens: Tensor, due: Tensor | None) -> None:
        counted = _when(tokens > 0, due)
        self.shares[row].add_(torch.where(counted[:, None], shares * tokens[:, None], 0).sum(0))
        self.tokens[row].add_((tokens * counted).sum())


def check_scores(scores: Tensor) -> None:
    if scores.ndim != 3 or not scores.is_floating_point():
        raise ValueError(
            "The scores must be a float tensor of shape [sequences, tokens, experts], not "
            f"{scores.dtype} of shape {tuple(scores.shape)}. If the router flattens its tokens, "
            "give scores.view(sequences, tokens, -1)."
        )


def _real_tokens(mask: Tensor | None, scores: Tensor) -> Tensor:
    shape = (*scores.shape[:2], 1)
    if mask is None:
        return scores.new_ones(shape, dtype=torch.bool)
    try:
        return fit_mask(mask.to(scores.device), shape).clone()
    except ValueError:
        raise ValueError(
            f"The mask has shape {tuple(mask.shape)}, and must be [sequences, tokens]: {shape[:2]}."
        ) from None


def _when(condition: Tensor, other: Tensor | None) -> Tensor:
    return condition if other is None else condition & other


def _of_scores(score: Tensor, choice: Tensor) -> dict[str, _Value]:
    experts = score.shape[-1]
    return {
        "balance_loss": _Value(experts * (choice * score).sum(-1)),
        "choice_imbalance": _Value(_coupling(choice, choice)),
        "score_imbalance": _Value(_coupling(score, score)),
        "coupling": _Value(_coupling(choice, score)),
        "alignment": _correlation(choice, score),  # The mean of either is u.
        "choice_max_over_mean": _Value(experts * choice.amax(-1)),
    }


def _of_dispatch(choice: Tensor, dispatch: Tensor) -> dict[str, _Value]:
    any_sent = dispatch.any(-1)
    return {
        "dispatch_imbalance": _Value(_coupling(dispatch, dispatch), any_sent),
        "dispatch_max_over_mean": _Value(dispatch.shape[-1] * dispatch.amax(-1), any_sent),
        "inactive_fraction": _Value((dispatch == 0).mean(-1, dtype=torch.float64)),
        "dispatch_distance": _Value((choice - dispatch).abs().sum(-1) / 2, any_sent),
    }


def _of_bias_and_dispatch(routing: Routing) -> dict[str, _Value]:
    if routing.bias is None or routing.dispatch is None:
        return {}
    return {"bias_dispatch_correlation": _correlation(routing.bias, routing.dispatch)}


def _coupling(first: Tensor, second: Tensor) -> Tensor:
    experts = first.shape[-1]
    return experts * ((first - 1 / experts) * (second - 1 / experts)).sum(-1)


def _correlation(first: Tensor, second: Tensor) -> _Value:
    """Pearson's, over experts. A constant vector has none."""
    (first, first_is_flat), (second, second_is_flat) = _direction(first), _direction(second)
    return _Value((first * second).sum(-1), ~(first_is_flat | second_is_flat))


def _direction(vector: Tensor) -> tuple[Tensor, Tensor]:
    centered = vector - vector.mean(-1, keepdim=True)
    length = centered.norm(dim=-1)
    return centered / length[..., None], length <= _FLAT * vector.norm(dim=-1)
