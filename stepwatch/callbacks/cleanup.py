"""What a callback lets go of when its run ends."""

from stepwatch.core.state import State


def drop_at_end(state: State, owner: object, *attributes: str) -> None:
    """Keep a callback from holding on to the model once the run is over."""
    for name in attributes:
        state.cleanup.callback(vars(owner).pop, name, None)
