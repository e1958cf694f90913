"""The names that `import stepwatch` offers."""

from stepwatch.callbacks.device_memory import DeviceMemory as DeviceMemory
from stepwatch.callbacks.empty_dataloader_guard import (
    EmptyDataloaderError as EmptyDataloaderError,
    EmptyDataloaderGuard as EmptyDataloaderGuard,
)
from stepwatch.callbacks.expectation_guard import (
    ExpectationError as ExpectationError,
    ExpectationGuard as ExpectationGuard,
)
from stepwatch.callbacks.gradient_noise import GradientNoise as GradientNoise
from stepwatch.callbacks.gradient_stats import GradientStats as GradientStats
from stepwatch.callbacks.health_guard import HealthError as HealthError, HealthGuard as HealthGuard
from stepwatch.callbacks.microbatch_loss import MicrobatchLoss as MicrobatchLoss
from stepwatch.callbacks.non_finite_guard import (
    NonFiniteError as NonFiniteError,
    NonFiniteGuard as NonFiniteGuard,
)
from stepwatch.callbacks.optimizer_stats import OptimizerStats as OptimizerStats
from stepwatch.callbacks.recommended import recommended as recommended
from stepwatch.callbacks.router_stats import RouterStats as RouterStats
from stepwatch.callbacks.skip_spikes import SkipSpikes as SkipSpikes
from stepwatch.callbacks.spike_guard import (
    DivergenceError as DivergenceError,
    SpikeGuard as SpikeGuard,
)
from stepwatch.callbacks.stall_guard import StallError as StallError, StallGuard as StallGuard
from stepwatch.callbacks.tensor_stats import TensorStats as TensorStats
from stepwatch.callbacks.throughput import Throughput as Throughput
from stepwatch.callbacks.uneven_data_guard import (
    UnevenDataError as UnevenDataError,
    UnevenDataGuard as UnevenDataGuard,
)
from stepwatch.core.callback import Callback as Callback, Declaration as Declaration
from stepwatch.core.errors import (
    Finding as Finding,
    GuardError as GuardError,
    RankMismatchError as RankMismatchError,
)
from stepwatch.core.hooks import hook as hook
from stepwatch.core.state import State as State
from stepwatch.integrations.watching import watch as watch
from stepwatch.loss.weighted import weighted_loss as weighted_loss
from stepwatch.metrics import (
    Count as Count,
    Max as Max,
    Min as Min,
    Moments as Moments,
    Sample as Sample,
    Statistic as Statistic,
    Sum as Sum,
)
from stepwatch.metrics.layouts import (
    FlatShard as FlatShard,
    Owned as Owned,
    Replicated as Replicated,
    Sharded as Sharded,
    Tied as Tied,
)
from stepwatch.run.active import gradients_ready as gradients_ready, record as record
from stepwatch.run.step_log import log as log
from stepwatch.sinks.console import ConsoleSink as ConsoleSink
from stepwatch.sinks.jsonl import JsonlSink as JsonlSink
from stepwatch.sinks.memory import MemorySink as MemorySink
from stepwatch.taps.graph_plan import GraphPlan as GraphPlan
from stepwatch.taps.observe import observe as observe
