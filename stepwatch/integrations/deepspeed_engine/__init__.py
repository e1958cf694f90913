"""Follows a DeepSpeed engine under whichever host has one. It never imports DeepSpeed."""

from stepwatch.integrations.deepspeed_engine.events import engine_in, optimizer_of, start_run

__all__ = ["engine_in", "optimizer_of", "start_run"]
