"""The callbacks that suit any run."""

from stepwatch.callbacks.device_memory import DeviceMemory
from stepwatch.callbacks.empty_dataloader_guard import EmptyDataloaderGuard
from stepwatch.callbacks.gradient_stats import GradientStats
from stepwatch.callbacks.health_guard import HealthGuard
from stepwatch.callbacks.microbatch_loss import MicrobatchLoss
from stepwatch.callbacks.non_finite_guard import NonFiniteGuard
from stepwatch.callbacks.optimizer_stats import OptimizerStats
from stepwatch.callbacks.spike_guard import SpikeGuard
from stepwatch.callbacks.throughput import Throughput
from stepwatch.core.callback import Callback


def recommended() -> list[Callback]:
    """Return new callbacks that suit any run, and read nothing from the device between reports.

    They are the adapters' three defaults, `OptimizerStats`, `Throughput`, `DeviceMemory`,
    `NonFiniteGuard(check="report")`, `SpikeGuard(stop_on=[])` and `HealthGuard`.

    Examples:
        >>> import stepwatch as sw
        >>> callbacks = [*sw.recommended(), sw.TensorStats("param", ["l2"])]
    """
    return [
        MicrobatchLoss(),
        GradientStats(),
        EmptyDataloaderGuard(),
        OptimizerStats(),
        Throughput(),
        DeviceMemory(),
        NonFiniteGuard(check="report"),
        SpikeGuard(stop_on=[]),
        HealthGuard(),
    ]
