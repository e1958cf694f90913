"""Getting hold of the tensors of an unmodified model."""
