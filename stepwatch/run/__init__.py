"""The order of hooks, reports, checkpoints and failure."""
