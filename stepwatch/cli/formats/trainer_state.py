"""The `log_history` of a Hugging Face Trainer's `trainer_state.json`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from stepwatch.cli.errors import InputError
from stepwatch.cli.formats.jsonl import is_number
from stepwatch.cli.lines import UNDECODABLE, BadRow, Row, parse_document, parse_step
from stepwatch.cli.progress import warn
from stepwatch.cli.text import listing

TRAINER_STATE = "trainer_state.json"


def read_trainer_state(path: Path, text: Iterable[str]) -> Iterator[Row]:
    """Yield each entry's numbers. `compute_metrics` may return anything, which is left out."""
    try:
        state = parse_document(text)
        if not isinstance(state, dict) or not isinstance(state.get("log_history"), list):
            raise ValueError('it has no list "log_history"')
    except ValueError as error:
        raise InputError(
            f"{path} is neither a {TRAINER_STATE} nor JSON Lines, with an object on each line: "
            f"{error}."
        ) from None

    left_out: set[str] = set()
    for number, entry in enumerate(state["log_history"], 1):
        try:
            if not isinstance(entry, dict) or "step" not in entry:
                raise BadRow('it has no "step".')
            if UNDECODABLE in "".join(entry):
                raise BadRow("it is not valid UTF-8. Save the file as UTF-8.")
            step = parse_step(entry.pop("step"))
        except BadRow as error:
            raise InputError(f'{path}: entry {number} of "log_history": {error}') from None
        values = {key: float(value) for key, value in entry.items() if is_number(value)}
        left_out |= entry.keys() - values.keys()
        yield step, values

    if left_out:
        warn(f"{path}: left out the values of {listing(sorted(left_out))} that are not numbers.")
    saved_at, planned = state.get("global_step"), state.get("max_steps")
    if isinstance(saved_at, int) and isinstance(planned, int) and saved_at < planned:
        warn(f"{path}: it was saved at step {saved_at} of {planned}, and has no later step.")
