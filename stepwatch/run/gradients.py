"""Follows the parameters' gradients through a step: backward passes, unscaling, the optimizers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from stepwatch.compat.ops import compiled_only_inline
from stepwatch.distributed.holdings import is_fsdp1, is_fsdp2
from stepwatch.distributed.topology import wrapper_ranks
from stepwatch.loss import misuse
from stepwatch.loss.grad_scaler import Scaler
from stepwatch.loss.rescale import stored_values
from stepwatch.run import active
from stepwatch.run.unsupported import refuse_unsupported

if TYPE_CHECKING:
    from stepwatch.run.run import Run

_SENTINELS = 4
_queue_after_backward = torch.autograd.Variable._execution_engine.queue_callback


class Gradients:
    """Finds the step's boundaries where nobody announces them, and notices misuse.

    Until `gradients_ready` has been called outright, every parameter has a hook, so that clipping
    before it cannot go unseen. From then on a few parameters of each optimizer are enough.

    Attributes:
        parameters: Those of the model and of the optimizers, each once.
        held: The ids of those that an optimizer updates.
        stepped: The optimizers that have stepped in this step, or were skipped by the scaler.
    """

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._optimizers = run.setup.optimizers
        self.scaler = Scaler(run.setup.scaler, self._optimizers)
        self.parameters: list[Tensor] = []
        self.held: set[int] = set()
        self.stepped: list[Optimizer] = []
        self._optimizer_hooks = ExitStack()
        self._inside_step = False
        self._held_count = -1
        self._announced = False
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._task = -1
        self._after_backward: dict[Tensor, tuple[int, int]] = {}
        self._changed_before_unscale = False
        self._left_unstepped = False

    def attach(self) -> None:
        cleanup = self._run.cleanup
        cleanup.enter_context(self._optimizer_hooks)
        cleanup.enter_context(register_optimizer_step_post_hook(self._post_step_hook))
        cleanup.callback(self._hook, [])
        self.scaler.attach(cleanup, self._around_unscale, self._before_step, self._after_step)
        self._hook_optimizers()

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Take over optimizers with which the host has replaced its earlier ones."""
        if list(optimizers) != self._optimizers and not self._run.ready:
            self._optimizers[:] = optimizers
            self._hook_optimizers()

    def _hook_optimizers(self) -> None:
        hooks = self._optimizer_hooks
        hooks.close()
        for optimizer in self._optimizers:
            refuse_unsupported(optimizer)
            hooks.enter_context(optimizer.register_step_pre_hook(self._pre_step_hook))
        self._held_count = -1
        self._list_parameters()
        self._hook(self.parameters if self._optimizers else [])

    @property
    def all_stepped(self) -> bool:
        return len(self.stepped) == len(self._optimizers)

    @property
    def accumulated(self) -> bool:
        """Whether a backward pass of this step has left gradients."""
        return bool(self._after_backward)

    @property
    def last_backward(self) -> int:
        """The id of the latest backward pass, or -1."""
        return self._task

    def resume(self, stepped: list[Optimizer], *, after_backward: bool) -> None:
        """Take the gradients as they are now, on either side of a graph."""
        self.stepped, self._after_backward = list(stepped), {}
        if after_backward:
            self._remember()

    def use_fp16(self) -> bool:
        """Whether gradients may pass through fp16, other than by autocast."""
        in_parameters = any(p.dtype == torch.float16 for p in self.parameters)
        modules = (m for e in self._run.inventory.modules for m in (*e.wrappers, e.module))
        return self.scaler.enabled or in_parameters or any(map(_may_narrow, modules))

    def backward_accumulates(self) -> bool:
        """Tell `backward()` from `autograd.grad()`, which leaves `.grad` alone."""
        if torch.autograd._is_checkpoint_valid():  # A backward pass with no `inputs`.
            return True
        try:
            # Compiled code asks from an operator, which runs below autograd.
            with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False):
                nodes = (get_gradient_edge(p).node for p in self.parameters if p.requires_grad)
                return any(map(torch._C._will_engine_execute_node, nodes))
        except RuntimeError:  # It is refused for the inputs of autograd.grad().
            return False

    def before_backward(self) -> None:
        """Hear from the loss that a backward pass begins, before it has changed any gradient."""
        run = self._run
        if self._task == torch._C._current_graph_task_id():
            return
        earlier = list(islice(self._after_backward.items(), _SENTINELS))
        # FSDP1 moves gradients aside during each forward pass.
        if earlier and not run.inventory.flattened:
            gradients = [p.grad for p, _ in earlier if p.grad is not None]
            if self._left_unstepped:
                if gradients and run.loss.scaling is not None:
                    run.loss.audit.see_carried_gradients(_any_nonzero(gradients))
            elif not run.ready and all(_fingerprint(p) != seen for p, seen in earlier):
                # A zero_grad() with no step: the weight so far no longer stands behind anything.
                discarded = torch.ones((), dtype=torch.bool, device=run.device)
                if gradients:
                    discarded = ~_any_nonzero(gradients).to(run.device)
                run.loss.window.masked_fill_(discarded, 0.0)
                run.dispatcher.private("_on_discard", discarded)
        self._left_unstepped = False
        self._on_gradient()

    def finalize(self, *, announced: bool) -> None:
        """Check and unscale the step's gradients."""
        run = self._run
        self._list_parameters()
        if self._changed_before_unscale or self._changed():
            # Whoever calls outright vouches for the gradients, except that they lack their scale.
            weighs = run.loss.weighted and run.loss.scaling is not None
            if weighs and not (announced and self._may_be_synced_by_hand()):
                need = "give them their final scale"
                raise RuntimeError(misuse.CHANGED_BEFORE_READY.format(step=run.step + 1, need=need))
            if run.reads_gradients and not announced:
                need = "show them to the callbacks"
                raise RuntimeError(misuse.CHANGED_BEFORE_READY.format(step=run.step + 1, need=need))
        self._announced = announced
        self.scaler.unscale()

    def end_step(self) -> None:
        run = self._run
        if self.stepped and run.loss.weighted and run.loss.scaling is not None:
            idle = [optimizer for optimizer in self._optimizers if optimizer not in self.stepped]
            if any(p.grad is not None for optimizer in idle for p in _parameters_of(optimizer)):
                raise RuntimeError(misuse.ALTERNATING.format(step=run.step + 1))
        self._left_unstepped = not self.stepped and not run.capture.armed
        if not self._left_unstepped:
            self._after_backward = {}
        self.stepped = []
        self._changed_before_unscale = False
        self.scaler.end_step()
        self._hook(self._sentinels() if self._announced else self.parameters)

    def _may_be_synced_by_hand(self) -> bool:
        """Whether the user may have to all-reduce gradients, which comes before they are ready."""
        run, settings = self._run, self._run.settings
        if run.ranks.size == 1:
            return False
        wrapped = wrapper_ranks(run.inventory.modules, None, run.ranks.size)
        return bool(settings.layouts or not wrapped or len(wrapped.ranks) < run.ranks.size)

    def _list_parameters(self) -> None:
        groups = [group["params"] for each in self._optimizers for group in each.param_groups]
        if (count := sum(map(len, groups))) != self._held_count:  # Groups can be added later.
            self._held_count = count
            held = [parameter for group in groups for parameter in group]
            self.held = set(map(id, held))
            self.parameters = list(dict.fromkeys([*held, *self._run.inventory.parameters]))

    def _sentinels(self) -> list[Tensor]:
        chosen = []
        for optimizer in self._optimizers:
            own = _parameters_of(optimizer)
            spread = [*own[:: max(1, len(own) // (_SENTINELS - 1))], *own[-1:]]
            chosen += [p for p in spread if p.requires_grad] or own
        return chosen

    def _hook(self, parameters: list[Tensor]) -> None:
        wanted = dict.fromkeys(
            p for p in parameters if p.requires_grad and p.is_leaf and not nn.parameter.is_lazy(p)
        )
        for parameter in self._hooks.keys() - wanted.keys():
            self._hooks.pop(parameter).remove()
        for parameter in wanted:
            if parameter not in self._hooks:
                hook = parameter.register_post_accumulate_grad_hook(self._on_gradient)
                self._hooks[parameter] = hook

    @compiled_only_inline
    def _on_gradient(self, _: Tensor | None = None) -> None:
        task = torch._C._current_graph_task_id()
        if task != self._task and task != -1:
            self._task = task
            self._run.on_backward()
            _queue_after_backward(self._remember_last)

    @compiled_only_inline
    def _remember_last(self) -> None:
        """Queue once more, to come after what DDP and FSDP have queued in this pass."""
        _queue_after_backward(self._remember)

    @compiled_only_inline
    def _remember(self) -> None:
        self._after_backward = {p: _fingerprint(p) for p in self._hooks if p.grad is not None}

    def _changed(self) -> bool:
        return any(
            p.grad is not None and _fingerprint(p) != seen
            for p, seen in self._after_backward.items()
        )

    @torch._disable_dynamo
    def _around_unscale(self, unscale: Callable[[], None]) -> None:
        self._changed_before_unscale |= self._changed()
        unscale()
        self._remember()

    @torch._disable_dynamo
    def _pre_step_hook(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._inside_step = True
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._before_step(optimizer)
            return None

        def closure_then_ready() -> Any:
            loss = closure()
            self._before_step(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_ready, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_ready}

    @torch._disable_dynamo
    def _post_step_hook(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """Hear of the step of any optimizer in the process."""
        if optimizer in self._optimizers:
            self._inside_step = False
            self._after_step(optimizer)
        elif not (self.stepped or self._inside_step):  # Or else it wraps ours, or ours wraps it.
            self._refuse_stand_in(optimizer)

    def _refuse_stand_in(self, optimizer: Optimizer) -> None:
        run = self._run
        shares = any(id(parameter) in self.held for parameter in _parameters_of(optimizer))
        if shares and run.window_microbatches and run is active.current():
            raise RuntimeError(misuse.UNKNOWN_OPTIMIZER.format(step=run.step + 1))

    def _before_step(self, optimizer: Optimizer) -> None:
        if getattr(optimizer, "grad_scale", None) is not None and not self.scaler.enabled:
            raise RuntimeError(misuse.UNKNOWN_SCALER)
        if torch._C._current_graph_task_id() != -1:
            raise RuntimeError(misuse.STEP_IN_BACKWARD)
        self._run.gradients_ready(announced=False)

    def _after_step(self, optimizer: Optimizer) -> None:
        if self._run.ready and optimizer not in self.stepped:
            self.stepped.append(optimizer)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


def _fingerprint(parameter: Tensor) -> tuple[int, int]:
    gradient = parameter.grad
    return (0, 0) if gradient is None else (id(gradient), gradient._version)


def _any_nonzero(gradients: list[Tensor]) -> Tensor:
    """An empty shard cannot tell, and counts as not zeroed."""
    stored = [stored_values(gradient) for gradient in gradients]
    found = [(values.any() | (values.numel() == 0)).to(stored[0].device) for values in stored]
    return torch.stack(found).any()


def _may_narrow(module: Any) -> bool:
    """Whether a DDP or FSDP wrapper may compute or send gradients in fp16."""
    policy = None
    if is_fsdp2(module):
        policy = module._get_fsdp_state()._mp_policy
    elif is_fsdp1(module):
        policy = module.mixed_precision
    dtypes = [getattr(policy, name, None) for name in ("param_dtype", "reduce_dtype")]
    return torch.float16 in dtypes or bool(vars(module).get("_comm_hooks"))
