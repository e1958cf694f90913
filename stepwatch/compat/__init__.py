"""The private names of torch and torchmetrics, each behind a small function."""
