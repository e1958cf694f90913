"""stepwatch under the Hugging Face `Trainer`."""

from stepwatch.compat.extras import needs_extra

with needs_extra("transformers", "transformers", "accelerate"):
    from stepwatch.integrations.transformers.adapter import TransformersAdapter

__all__ = ["TransformersAdapter"]
