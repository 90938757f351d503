from dataclasses import dataclass

from torch import Tensor

from moefast.models.inputs import Inputs


@dataclass(frozen=True)
class CausalMoEOutput:
    logits: Tensor  # [B, C]
    expert_logits: Tensor  # [K, B, C]
    gate: Tensor  # [B, K], the routing weights: uniform during warm-up
    edge_mask: Tensor  # [K, E]
    edge_logits: Tensor  # [K, E]

    # Internal, for the loss and the analyses.
    expert_embeddings: Tensor  # [K, B, H]
    gate_probs: Tensor  # [B, K], the gate's own answer, also during warm-up
    label_probe: Tensor | None  # [K, B, C]
    environment_probe: Tensor | None  # [K, B, environments]
    inputs: Inputs
