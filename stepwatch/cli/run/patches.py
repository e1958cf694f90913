"""Where the command gets hold of a training. `imports` calls each function with its module."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from stepwatch.cli.run.session import current


def torch(module: Any) -> None:
    def then_follow(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def wrapper(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            method(optimizer, *args, **kwargs)
            session = None if module.compiler.is_compiling() else current()
            if session and session.is_free and (loops := session.load("loops")):
                loops.follow(optimizer, is_new=method.__name__ == "__init__")

        return wrapper

    kind = module.optim.Optimizer
    kind.__init__, kind.__setstate__ = then_follow(kind.__init__), then_follow(kind.__setstate__)


def lightning(module: Any) -> None:
    # Not `fit`: this runs in each rank, also in those that the Trainer spawns.
    _watch_calls(module.Trainer, "_run", "lightning", lambda own: own.state.fn == "fit")


def transformers(module: Any) -> None:
    _watch_calls(module.Trainer, "train", "transformers")


def tnt(module: Any) -> None:
    _watch_calls(module, "_train_impl", "tnt")  # Which `train` and `fit` both call.


def deepspeed(module: Any) -> None:
    init = module.DeepSpeedEngine.__init__

    @functools.wraps(init)
    def wrapper(engine: Any, /, *args: Any, **kwargs: Any) -> None:
        init(engine, *args, **kwargs)
        if (session := current()) and session.is_free and (loops := session.load("loops")):
            loops.follow_engine(session, engine)

    module.DeepSpeedEngine.__init__ = wrapper


def own_setup(module: Any) -> None:
    def new(kind: type, /, *args: Any, **kwargs: Any) -> Any:  # It also sees one unpickled.
        if (session := current()) and not session.making_host:
            session.stand_back()
        return object.__new__(kind)

    module.Host.__new__ = staticmethod(new)


def _watch_calls(
    owner: Any, name: str, host: str, trains: Callable[[Any], bool] = lambda _: True
) -> None:
    if (train := getattr(owner, name, None)) is None:  # The watcher will see its optimizer step.
        return

    @functools.wraps(train)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        session = current()
        trainers = session and session.is_free and trains(args[0]) and session.load("trainers")
        with trainers.watching(session, host, args) if trainers else nullcontext():
            return train(*args, **kwargs)

    setattr(owner, name, wrapper)
