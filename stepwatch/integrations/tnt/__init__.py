"""stepwatch under TorchTNT."""

from stepwatch.integrations.tnt.adapter import TNTAdapter

__all__ = ["TNTAdapter"]
