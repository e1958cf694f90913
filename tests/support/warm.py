"""Imported last by the ranks' fork server, to do once what every rank would spend a second on."""

import atexit
import gc

import torch

from stepwatch.metrics import GradientStatistics

# It loads the fused kernel. Nothing here may start a thread, which a fork would lose.
GradientStatistics().update([torch.ones(2)])
# A collection in a rank would otherwise walk, and so copy, all that has been imported.
gc.freeze()
atexit.register(gc.unfreeze)  # Or triton reports leaks.
