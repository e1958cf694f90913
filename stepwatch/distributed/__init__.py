"""How ranks talk, and which rank holds which part of each tensor, and of the data."""
