"""The router values, token by token in Python floats, with nothing of stepwatch."""

import math
from statistics import correlation, fmean, pstdev

import pytest


def shares(counts):
    total = math.fsum(counts)
    return [count / total for count in counts] if total else None


def dot(first, second):
    return math.fsum(x * y for x, y in zip(first, second, strict=True))


def varies(vector):
    return vector is not None and max(vector) - min(vector) > 1e-13


def of_shares(p, f, a, has_map):
    size = len(p)
    dp, df = ([x - 1 / size for x in vector] for vector in (p, f))
    values = {
        "balance_loss": size * dot(f, p),
        "choice_imbalance": size * dot(df, df),
        "score_imbalance": size * dot(dp, dp),
        "coupling": size * dot(df, dp),
        "choice_max_over_mean": size * max(f),
    }
    if varies(p) and varies(f):
        values["alignment"] = dot(df, dp) / math.sqrt(dot(df, df) * dot(dp, dp))
    if has_map:
        values["inactive_fraction"] = a.count(0) / size if a else 1.0
    if a:
        values["dispatch_imbalance"] = size * sum((x - 1 / size) ** 2 for x in a)
        values["dispatch_max_over_mean"] = size * max(a)
        values["dispatch_distance"] = sum(abs(x - y) for x, y in zip(f, a, strict=True)) / 2
    return values


def of_sequence(scores, sent, bias, top_k):
    experts = range(len(scores[0]))
    ranked = [sorted(experts, key=token.__getitem__, reverse=True) for token in scores]
    p = [fmean(token[e] / sum(token) for token in scores) for e in experts]
    f = shares([sum(e in order[:top_k] for order in ranked) for e in experts])
    a = sent and shares([sum(bool(token[e]) for token in sent) for e in experts])
    values = of_shares(p, f, a, sent is not None)
    if top_k < len(experts):
        values["boundary_margin"] = fmean(
            max(0, token[order[top_k - 1]] - token[order[top_k]]) / token[order[top_k - 1]]
            for token, order in zip(scores, ranked, strict=True)
        )
    if sent:
        values["dispatch_overlap"] = fmean(
            bool(token[e]) for token, order in zip(sent, ranked, strict=True) for e in order[:top_k]
        )
    if bias:
        values["bias_mean"], values["bias_std"] = fmean(bias), pstdev(bias)
        values["bias_range"], values["bias_absmax"] = max(bias) - min(bias), max(map(abs, bias))
        for name, vector in {"score": p, "choice": f, "dispatch": a}.items():
            if varies(bias) and varies(vector):
                values[f"bias_{name}_correlation"] = correlation(bias, vector)
    return values, (p, f, a)


def of_router(calls, top_k):
    """Each call is (scores, mask, routing map or None, bias or None)."""
    rows, vectors, weights = [], [], []
    for scores, mask, sent, bias in calls:
        for index, real in enumerate(mask):
            if real.any():
                row, own = of_sequence(
                    scores[index][real].tolist(),
                    None if sent is None else sent[index][real].tolist(),
                    None if bias is None else bias.tolist(),
                    top_k,
                )
                rows.append(row)
                vectors.append(own)
                weights.append(int(real.sum()))
    if not rows:
        return {}

    def pooled(column):
        weighted = [[w * x for x in v] for v, w in zip(column, weights, strict=True) if v]
        return shares([math.fsum(expert) for expert in zip(*weighted, strict=True)])

    names = {name for row in rows for name in row}
    values = {name: fmean(row[name] for row in rows if name in row) for name in names}
    pools = of_shares(*map(pooled, zip(*vectors, strict=True)), "dispatch_overlap" in names)
    values |= {f"{name}_pooled": value for name, value in pools.items()}
    values["balance_loss_max"] = max(row["balance_loss"] for row in rows)
    values["balance_loss_gap"] = values["balance_loss"] - values["balance_loss_pooled"]
    return values


def row_of(calls_by_layer, top_k, prefix="router"):
    layers = {layer: of_router(calls, top_k) for layer, calls in calls_by_layer.items()}
    row = {}
    for name in {name for values in layers.values() for name in values}:
        found = {layer: values[name] for layer, values in layers.items() if name in values}
        key, numbers = f"{prefix}/{name}", list(found.values())
        row |= {f"{key}/{layer}": value for layer, value in found.items() if layer}
        row[key] = max(numbers) if name in ("balance_loss_max", "bias_absmax") else fmean(numbers)
        if name in ("boundary_margin", "dispatch_overlap"):
            row[f"{key}/worst"] = min(numbers)
        elif name in ("bias_mean", "bias_dispatch_correlation"):
            row[f"{key}/worst"] = max(numbers, key=abs)
        else:
            row[f"{key}/worst"] = max(numbers)
    return row


def assert_close(values, expected):
    found = {key: float(value) for key, value in values.items() if key != "step"}
    assert found.keys() == expected.keys()
    assert found == pytest.approx(expected, rel=1e-9, abs=1e-12)
