"""The causal-subgraph mixture of experts."""
