"""The weighted loss: what users call, and how a run makes its gradient exact."""
