"""What a callback is, and what it sees of a run."""
