"""Short names for runs and layers."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

_LONGEST = 24
# With its number, as in `layers.10`, `lr0.001` and `lr3e-4`, and with the mark that ends it.
_WORD = re.compile(r"[^\W_]{1,16}(?:\.\d{1,8}|(?<=\de)-\d{1,3})?[\W_]?|.", re.DOTALL)


def run_names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    parts = [(*path.parent.parts[1:], _stem(path)) for path in map(Path.absolute, paths)]
    for length in range(1, max(map(len, parts)) + 1):
        names = ["/".join(part[-length:]) for part in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{path.name} ({number})" for number, path in enumerate(paths, 1)]


def _stem(path: Path) -> str:
    return path.resolve().name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem


def shorten(names: Sequence[str]) -> list[str]:
    """Cut long names where they are alike: the commonest words go first, and none become equal."""
    if len(names) < 2:
        return list(names)
    words = [_WORD.findall(name) if len(name) > _LONGEST else [] for name in names]
    counts = Counter(word for each in words for word in dict.fromkeys(each))
    short, cut = list(names), set[str]()
    for word, count in counts.most_common():
        holders = [index for index, each in enumerate(words) if word in each]
        if count < len(names) and all(len(short[index]) <= _LONGEST for index in holders):
            continue
        trial = short.copy()
        for index in holders:
            kept = "".join("…" if each == word or each in cut else each for each in words[index])
            trial[index] = re.sub(r"[\W_]?…+", "…", kept)
        if len(set(trial)) == len(set(names)) and "…" not in trial:
            short = trial
            cut.add(word)
    return short
