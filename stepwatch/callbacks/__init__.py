"""What users add to a run: one file or folder a callback."""
