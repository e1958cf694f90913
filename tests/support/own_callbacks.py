"""Callbacks as users would write them."""

import stepwatch as sw
from stepwatch.metrics import GradientStatistics


class Mine(sw.Callback):
    def __init__(self, **schedule):
        super().__init__(**schedule)
        self.statistics = GradientStatistics()

    def on_gradients_ready(self, state):
        self.statistics.update(state.gradients.values())
        state.log("mine", self.statistics)


class Skips(sw.Callback):
    def __init__(self, step, rank=0):
        super().__init__()
        self.where = step, rank

    def on_gradients_ready(self, state):
        if (state.step, state.ranks.rank) == self.where:
            state.skip_step()
