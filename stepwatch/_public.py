"""The names that `import stepwatch` offers."""

from stepwatch.callbacks.device_memory import DeviceMemory
from stepwatch.callbacks.empty_dataloader_guard import EmptyDataloaderError, EmptyDataloaderGuard
from stepwatch.callbacks.expectation_guard import ExpectationError, ExpectationGuard
from stepwatch.callbacks.gradient_stats import GradientStats
from stepwatch.callbacks.microbatch_loss import MicrobatchLoss
from stepwatch.callbacks.non_finite_guard import NonFiniteError, NonFiniteGuard
from stepwatch.callbacks.router_stats import RouterStats
from stepwatch.callbacks.spike_guard import DivergenceError, SpikeGuard
from stepwatch.callbacks.stall_guard import StallError, StallGuard
from stepwatch.callbacks.tensor_stats import TensorStats
from stepwatch.callbacks.throughput import Throughput
from stepwatch.callbacks.uneven_data_guard import UnevenDataError, UnevenDataGuard
from stepwatch.core.callback import Callback
from stepwatch.core.errors import GuardError, RankMismatchError
from stepwatch.core.state import State
from stepwatch.loss.weighted import weighted_loss
from stepwatch.metrics import Count, Max, Min, Moments, Sample, Statistic, Sum
from stepwatch.metrics.layouts import FlatShard, Owned, Replicated, Sharded, Tied
from stepwatch.run.active import gradients_ready, record
from stepwatch.sinks.console import ConsoleSink
from stepwatch.sinks.jsonl import JsonlSink
from stepwatch.sinks.memory import MemorySink
from stepwatch.taps.graph_plan import GraphPlan
from stepwatch.taps.taps import observe
