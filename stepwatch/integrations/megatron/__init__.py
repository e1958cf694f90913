"""Megatron Core. Importing this does not import Megatron."""

from stepwatch.integrations.megatron.adapter import MegatronAdapter
from stepwatch.integrations.megatron.graph_settings import apply_graph_plan, graph_plan

__all__ = ["MegatronAdapter", "apply_graph_plan", "graph_plan"]
