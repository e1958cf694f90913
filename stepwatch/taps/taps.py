"""Puts hooks on the modules whose tensors somebody watches."""

from collections.abc import Iterable
from contextlib import ExitStack

from stepwatch.compat.ops import accept_dtensors
from stepwatch.distributed.inventory import Inventory
from stepwatch.distributed.names import NamedModule
from stepwatch.taps.delivery import Delivery, Watch, deliveries
from stepwatch.taps.module_hooks import AfterForward, BeforeForward, prepare_compiler
from stepwatch.taps.observe import observing
from stepwatch.taps.selection import local_modules
from stepwatch.taps.site import MODULE_SOURCES, Site
from stepwatch.taps.skips import Skips, compiler_minding_hooks


class Taps:
    """All of a run's hooks on modules, at most one pair for each."""

    def __init__(self, delivery: Delivery, inventory: Inventory, cleanup: ExitStack) -> None:
        self.delivery, self.inventory, self._cleanup = delivery, inventory, cleanup
        self.sites: dict[str, Site] = {}
        self._holding: set[Site] = set()  # Those that keep something during a pass.
        self.skips = Skips(delivery, inventory, self.sites)
        deliveries.append(delivery)
        cleanup.callback(deliveries.remove, delivery)
        cleanup.enter_context(compiler_minding_hooks())
        prepare_compiler()
        for operator in ("tap", "observe", "record"):
            accept_dtensors(operator)

    def add(self, watch: Watch, source: str, modules: Iterable[str]) -> None:
        """For a name of `observe`, the function is told the innermost of `modules` that called."""
        watch.source = source
        self.delivery.schedules.add(watch.schedule)
        entries, observed = local_modules(self.inventory, modules), source not in MODULE_SOURCES
        if observed:
            self.delivery.listen(source, watch, grouped=bool(entries))
            self._cleanup.enter_context(observing(source))
        for entry in entries:
            site = self._site(entry, hooked_before=source not in ("output", "output_grad"))
            if observed:
                site.tracked = True
                continue
            site.listeners[source].append(watch)
            if source in ("residual", "output_grad"):
                self._holding.add(site)
            if site.graphed:
                self.delivery.capture.add_gate(watch.schedule)

    def begin_microbatch(self) -> None:
        self.delivery.begin_microbatch()
        for site in self._holding:
            site.forget_pass()

    def _site(self, entry: NamedModule, *, hooked_before: bool) -> Site:
        # Outside its wrappers a module is neither recomputed nor compiled. The root is the
        # exception: we cannot know through which wrappers it is called.
        module = entry.wrappers[0] if entry.wrappers and entry.name else entry.module
        keep = self._cleanup.enter_context
        if (site := self.sites.get(entry.name)) is None:
            site = self.sites[entry.name] = Site(self.delivery, self.inventory, entry.name)
            self._cleanup.callback(site.close)
            self.skips.add(site, self._cleanup)
            keep(module.register_forward_hook(AfterForward(site)))
        if hooked_before and not site.hooked_before:
            site.hooked_before, hook = True, BeforeForward(site, entry.module)
            keep(module.register_forward_pre_hook(hook, with_kwargs=True))
        return site
