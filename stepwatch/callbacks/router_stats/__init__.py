"""The health of mixture-of-experts routers."""

from stepwatch.callbacks.router_stats.callback import RouterStats

__all__ = ["RouterStats"]
