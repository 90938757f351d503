from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from moefast.common.checks import check_at_least, check_choice
from moefast.common.operands import Activation
from moefast.data.graphs import Dataset
from moefast.data.schema import TASKS
from moefast.models.causal_moe import gate_features
from moefast.models.causal_moe.config import PRESETS, CausalMoEConfig
from moefast.models.causal_moe.loss import CausalMoELoss, causal_moe_loss
from moefast.models.causal_moe.output import CausalMoEOutput
from moefast.models.inputs import Inputs, feature_sizes, read_batch
from moefast.models.method import Method
from moefast.nn.edge_masker import EdgeMasker, Subgraphs, draw_subgraphs, noise_keys
from moefast.nn.gate import EntmaxGate
from moefast.nn.gin import GroupedGIN
from moefast.nn.linear import GroupedLinear, GroupedMLP
from moefast.nn.losses import mean_over_pairs
from moefast.nn.norm import statistics_momentum
from moefast.ops import aggregate
from moefast.ops.activate import activate
from moefast.ops.random import edge_noise

PERTURBATION_LOGIT = -2.1972246  # logistic noise falls below this one time in ten
PERTURBATION_COLUMN = 1 << 30  # of the random stream, apart from the masks' samples


class CausalMoE(Method):
    """K experts that each classify a graph from a subgraph of their choice, and a sparse gate.

    Args:
        in_channels: the number of float node features, or each categorical column's size.
        num_classes: at least 2; for the other tasks, the number of targets.
        edge_channels: the same for `edge_attr`; by default edge features are not read.
        num_environments: with the gate features `full`, the number of values of `env_id`.
        task: "classification", or with float labels [B, T] and NaN for a blank, "multilabel"
            or "regression".
        **options: see docs/causal-moe.md.

    Example:
        >>> from torch_geometric.data import Data
        >>> model = moefast.CausalMoE(in_channels=4, num_classes=3, hidden_channels=16)
        >>> out = model(Data(torch.randn(9, 4), torch.randint(9, (2, 20))))  # or a Batch
        >>> model.loss(out, y=torch.tensor([2])).total.backward()
    """

    Config = CausalMoEConfig
    presets = PRESETS
    search_space = {"keep_rate": (0.1, 0.9)}
    static = takes_padding = True
    uniform_routing: Tensor

    def __init__(
        self,
        in_channels: int | Sequence[int],
        num_classes: int,
        num_experts: int = 8,
        hidden_channels: int = 300,
        num_layers: int = 3,
        dropout: float = 0.5,
        keep_rate: float = 0.55,
        *,
        edge_channels: int | Sequence[int] | None = None,
        num_environments: int = 1,
        task: str = "classification",
        **options: Any,
    ) -> None:
        super().__init__()
        for name in options:
            check_choice("option", name, [each.name for each in fields(CausalMoEConfig)])
        for name, value in self.input_defaults("graph", edge_channels).items():
            options[name] = value if options.get(name) is None else options[name]
        self.config = config = CausalMoEConfig(
            num_experts, hidden_channels, num_layers, dropout, keep_rate, **options
        )
        check_choice("task", task, TASKS)
        self.task = task
        check_at_least(2 if task == "classification" else 1, num_classes=num_classes)
        if task != "classification" and (config.gate_features == "full" or config.logit_adjustment):
            raise ValueError(
                f"{task} has no single class for each graph, which logit_adjustment and the "
                "gate_features 'full' (of the recipe 'paper') need"
            )
        check_at_least(1, num_environments=num_environments)
        self.in_channels = feature_sizes("in_channels", in_channels)
        self.edge_channels = (
            None if edge_channels is None else feature_sizes("edge_channels", edge_channels)
        )

        experts, width = num_experts, hidden_channels
        gin = self.in_channels, width, num_layers, dropout, self.edge_channels, config.self_weight
        self.encoder = GroupedGIN(1, *gin, config.shared_edge_encoder)
        self.masker = EdgeMasker(
            experts,
            width,
            tau=config.tau,
            noise=config.noise,
            symmetric=config.symmetric,
            eval_mask=config.eval_mask,
        )
        self.experts = GroupedGIN(experts, *gin, config.shared_edge_encoder, config.normalise_sums)
        self.heads = GroupedMLP(experts, width, width, num_classes)
        self.gate = EntmaxGate(gate_features.NUM_FEATURES[config.gate_features], alpha=config.alpha)
        full = config.gate_features == "full"
        self.label_probe = GroupedLinear(experts, width, num_classes) if full else None
        self.environment_probe = (
            GroupedLinear(experts, width, num_environments)
            if full and num_environments > 1
            else None
        )
        # A tensor, so that it is saved with the weights and can change under a CUDA graph.
        self.register_buffer("uniform_routing", torch.tensor(False))
        self._gate_only = False

    @classmethod
    def input_defaults(cls, level: str | None, edge_channels: Any) -> dict[str, Any]:
        return {} if edge_channels is None else {"self_weight": 1.0}  # GINE's, in both recipes

    @classmethod
    def implied_options(cls, chosen: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        if chosen.get("data") is not None:
            implied["eval_mask"] = "expected"  # a sample depends on how a graph is numbered
        if chosen.get("balance"):
            implied["logit_adjustment"] = True
            implied["task_weight"] = 10.0 if chosen.get("recipe", "released") == "released" else 1.0
        return implied

    @classmethod
    def evens_classes(cls, config: CausalMoEConfig) -> bool:
        return config.logit_adjustment

    @property
    def expert_names(self) -> list[str]:
        return [str(k) for k in range(self.config.num_experts)]

    @property
    def warm_up(self) -> bool:
        """Whether routing is uniform. The gate still learns from its own loss term."""
        return bool(self.uniform_routing)

    @warm_up.setter
    def warm_up(self, value: bool) -> None:
        self.uniform_routing.fill_(value)

    @property
    def gate_only(self) -> bool:
        """Whether all but the gate is frozen, and runs as in evaluation."""
        return self._gate_only

    @gate_only.setter
    def gate_only(self, value: bool) -> None:
        self._gate_only = value
        self.requires_grad_(not value)
        self.gate.requires_grad_(True)
        self.train(self.training)

    def train(self, mode: bool = True) -> "CausalMoE":
        super().train(mode)
        if self._gate_only:
            for module in self.children():
                module.train(mode and module is self.gate)
        return self

    def forward(self, batch: Any) -> CausalMoEOutput:
        inputs = read_batch(batch, self.in_channels, self.edge_channels, self.masker.b2)
        if self.graph_channels:
            inputs = replace(inputs, graph_term=self.graph_term(batch))
        z = self.encoder(inputs.x, inputs.plan, inputs.edge_attr)
        samples = draw_subgraphs(self.masker, z, inputs.plan, self.config.eval_samples)
        draws = [self._predict(inputs, z, subgraphs) for subgraphs in samples]
        if len(draws) == 1:
            return draws[0]
        means: dict[str, Any] = {
            name: torch.stack([getattr(draw, name) for draw in draws]).mean(0)
            for name, value in vars(draws[0]).items()
            if isinstance(value, Tensor)
        }
        return replace(draws[0], **means)

    def loss(self, out: CausalMoEOutput, y: Tensor) -> CausalMoELoss:
        return causal_moe_loss(out, y, self.config, self.task)

    def rate_shares(self) -> dict[str, float]:
        return {"gate": self.config.gate_lr_share}

    def total_epochs(self, epochs: int) -> int:
        return epochs + self.config.gate_epochs

    def start_epoch(self, epoch: int, epochs: int) -> str:
        self.gate_only = epoch >= epochs
        self.warm_up = epoch < min(self.config.warm_up_epochs, epochs)
        return "gate only" if self.gate_only else "warm-up" if self.warm_up else ""

    def diagnostics(self, out: CausalMoEOutput) -> dict[str, Tensor]:
        keep_rate, corr = out.inputs.mask_stats(out.edge_mask)
        edges = out.inputs.edge_counts()
        return {
            "load": out.gate,
            "keep_rate": keep_rate.where(edges[:, None] > 0, torch.nan),
            "mask_correlation": mean_over_pairs(corr.abs()).where(edges > 1, torch.nan),
        }

    def embedding_of(self, out: CausalMoEOutput) -> Tensor:
        return out.expert_embeddings.transpose(0, 1).flatten(1)

    def _predict(self, inputs: Inputs, z: Activation, subgraphs: Subgraphs) -> CausalMoEOutput:
        edge_mask, node_mask, edge_logits = subgraphs
        seeds = self.experts.draw_seeds(inputs.plan.device)
        vectors, logits = self._run_experts(inputs, edge_mask, node_mask, seeds)
        features = gate_features.output_features(logits.detach(), self.task)

        label_probe = environment_probe = None
        if self.label_probe is not None:
            with torch.no_grad():
                dropped = _dropped_part(activate(z)[0], inputs, edge_mask)
                perturbed = self._perturbed_logits(inputs, subgraphs, seeds)
                kept_nodes = inputs.pool(node_mask[..., None], "sum")[..., 0]
                kept_edges = inputs.mask_stats(edge_mask)[0].T * inputs.edge_counts()
            label_probe = self.label_probe(dropped).to(logits.dtype)
            environment_entropy = torch.zeros_like(kept_nodes)
            if self.environment_probe is not None:
                environment_probe = self.environment_probe(vectors.detach()).to(logits.dtype)
                environment_entropy = gate_features.entropy(environment_probe.detach())
            more = [
                -gate_features.divergence(logits.detach(), perturbed),
                environment_entropy,
                gate_features.entropy(label_probe.detach()),
                kept_nodes.log1p(),
                kept_edges.log1p(),
            ]
            features = torch.cat([features, gate_features.stack(more)], dim=2)

        with self._gate_statistics():
            probs = self.gate(features)
        routing = probs.masked_fill(self.uniform_routing, 1 / self.config.num_experts)
        return CausalMoEOutput(
            logits=(routing.T[..., None] * logits).sum(0),
            expert_logits=logits,
            expert_embeddings=vectors,
            gate=routing,
            edge_mask=edge_mask,
            edge_logits=edge_logits,
            gate_probs=probs,
            label_probe=label_probe,
            environment_probe=environment_probe,
            inputs=inputs,
        )

    @contextmanager
    def _gate_statistics(self) -> Iterator[None]:
        moments = self.gate.moments
        if moments.training or self.config.gate_statistics == "running":
            yield
            return
        try:
            with statistics_momentum(moments.train(), 0):
                yield
        finally:
            moments.eval()

    def _run_experts(
        self,
        inputs: Inputs,
        edge_mask: Tensor,
        node_mask: Tensor,
        seeds: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Each expert's graph vectors [K, B, H] and logits [K, B, C]."""
        graph = inputs.x, inputs.plan, inputs.edge_attr
        edge_weight = edge_mask if self.config.mask_messages else None
        h = self.experts(*graph, edge_weight, node_mask, seeds)
        if self.config.pool_nodes == "all":
            vectors = inputs.readout(h, self.config.pooling)
        else:
            reduce = "max" if self.config.pooling == "max" else "sum"
            vectors = inputs.pool(activate(h) * node_mask[..., None], reduce)
            if self.config.pooling == "mean":
                vectors = vectors / inputs.pool(node_mask[..., None], "sum").clamp(min=1)
        if inputs.graph_term is not None:
            vectors = vectors + inputs.graph_term
        return vectors, self.heads(vectors).to(edge_mask.dtype)

    def _perturbed_logits(
        self, inputs: Inputs, subgraphs: Subgraphs, seeds: Tensor | None
    ) -> Tensor:
        """The experts' logits without a tenth of the edges, under the same dropout."""
        seed, rows = noise_keys(self.masker, inputs.plan, None)
        noise = edge_noise(seed, rows, 1, PERTURBATION_COLUMN, logistic=True)
        edge_mask = subgraphs.edge_mask * (noise > PERTURBATION_LOGIT)
        with statistics_momentum(self.experts, 0):
            return self._run_experts(inputs, edge_mask, subgraphs.node_mask, seeds)[1]


def _dropped_part(z: Tensor, inputs: Inputs, edge_mask: Tensor) -> Tensor:
    """The mean of z [N, H] over the sources of the edges that each expert dropped: [K, B, H]."""
    dropped = 1 - edge_mask
    count = inputs.pool(aggregate(dropped.new_ones(z.size(0), 1), inputs.plan, dropped), "sum")
    return inputs.pool(aggregate(z, inputs.plan, dropped), "sum") / count.clamp(min=1)
