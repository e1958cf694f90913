"""What the name of a key says about it."""

import re
from collections.abc import Callable, Container, Mapping

LOSS = "train/loss"
GRADIENT_NORM = "grad/l2"
BYTE_KEYS = {
    f"memory/{name}" for name in ("allocated", "reserved", "peak", "free", "total", "resident")
}
RANK_KEYS = {"memory/fullest_rank", "throughput/slowest_rank"}
_NEVER_BY_LAYER = ("train/", "eval/", "spike/", "memory/", "throughput/", "nonfinite/")

_TRAINING_WORDS = {"train", "training", "step", "batch", "iter", "epoch", "total", "lm"}
_EVALUATION_WORDS = {"eval", "evaluation", "val", "valid", "validation", "dev", "test"}
_PLAYERS = {"d", "g", "disc", "discriminator", "gen", "generator", "actor", "critic", "policy"}
_RETURNS = {"reward", "return", "returns", "rollout", "episode", "episodic"}
_LOSS_NAMES = ({"loss"}, {"losses"}, {"lossf"})
_NORM_NAMES = (
    *({name, "norm"} for name in ("grad", "grads", "gradient", "gradients")),
    {"grad", "2.0", "norm"},
    {"grad", "2", "norm"},
    {"gradnorm"},
)


def loss_key(counts: Mapping[str, int]) -> str | None:
    """The training loss: ours, or a host's `loss`, `train_loss_step`, `Loss/train` and the like.

    Args:
        counts: How many values each key has.
    """
    return _usual_key(LOSS, counts, lambda words: words in _LOSS_NAMES)


def gradient_norm_key(counts: Mapping[str, int]) -> str | None:
    """The overall gradient norm: ours, `grad_norm`, `grad_2.0_norm_total` and the like."""
    key = _usual_key(GRADIENT_NORM, counts, lambda words: words - {"global"} in _NORM_NAMES)
    return key or next((key for key in ("optimizer/grad_l2", "norm") if key in counts), None)


def is_evaluation_loss(key: str) -> bool:
    """Lightning's `val_loss_step` is none: its steps count evaluation batches."""
    words = _words(key)
    is_named = "loss" in words and bool(words & _EVALUATION_WORDS)
    return is_named and not words & {"step", "spike", "weight", "std", "scale"}


def is_gradient(key: str) -> bool:
    """Whether `key` measures gradients, which a loss scaler lets overflow now and then."""
    return any(word.startswith("grad") for word in _words(key))


def tells_of_a_game(key: str) -> bool:
    """Whether `key` is of a GAN or of reinforcement learning, whose losses need not fall."""
    words = _words(key)
    return bool(words & _RETURNS or ("loss" in words and words & _PLAYERS))


def is_learning_rate(key: str) -> bool:
    words = _words(key)
    return "lr" in words or {"learning", "rate"} <= words


def is_throughput(key: str) -> bool:
    """Ours, and a host's `tokens_per_sec`, `samples_per_second` or `mfu`."""
    words = _words(key)
    is_rate = "mfu" in words or re.search(r"(per.?|/)sec(ond)?(?![a-z])", key.lower()) is not None
    return is_rate and not words & {*_EVALUATION_WORDS, "spike"}


def layer_of_gradient_norm(key: str) -> str | None:
    """The layer of `grad/l2/<layer>`, or of a host's `grad_2.0_norm/<parameter>`."""
    statistic, _, layer = key.rpartition("/")
    is_norm = statistic == GRADIENT_NORM or _words(statistic) - _TRAINING_WORDS in _NORM_NAMES
    return layer if is_norm and layer not in {*_TRAINING_WORDS, "global", "worst"} else None


def _usual_key(
    ours: str, counts: Mapping[str, int], is_name: Callable[[set[str]], bool]
) -> str | None:
    """Hosts also log an epoch's or a whole run's mean, so the key with the most values wins."""
    if ours in counts:
        return ours
    keys = sorted((key for key in counts if is_name(_words(key) - _TRAINING_WORDS)), key=len)
    return max(keys, key=counts.__getitem__, default=None)


def _words(key: str) -> set[str]:
    return set(re.split(r"[/_ -]", key.lower()))


def split_layer(key: str, keys: Container[str]) -> tuple[str, str] | None:
    """The statistic and the layer of `<source>/<statistic>/<layer>`, or `None` for other keys.

    A user's own key can have three parts too. A layer has a number, or an overall value beside it.
    """
    statistic, _, layer = key.rpartition("/")
    if "/" not in statistic or layer == "worst" or key.startswith(_NEVER_BY_LAYER):
        return None
    if statistic in keys or re.search(r"(^|\.)[0-9]+(\.|$)", layer):
        return statistic, layer
    return None


def spiking_key(key: str, keys: Container[str]) -> str | None:
    """The key whose spikes `key` flags, if it is such a flag."""
    if not key.startswith("spike/"):
        return None
    watched = key.removeprefix("spike/")
    is_score = watched.partition("/")[0] == "score" and watched not in keys
    return None if is_score else watched


def counts_nonfinite(key: str) -> bool:
    """Whether `key` is the `nonfinite` statistic of some source."""
    return not key.startswith("spike/") and "nonfinite" in key.split("/")[1:]
