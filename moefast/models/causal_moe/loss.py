from typing import NamedTuple

import torch
from torch import Tensor

from moefast.models.causal_moe.config import CausalMoEConfig
from moefast.models.causal_moe.output import CausalMoEOutput
from moefast.models.inputs import read_labels
from moefast.nn.losses import diversity_loss, masked_mean
from moefast.ops import mask_stats
from moefast.ops._kernel_op import widen
from moefast.ops._plan import edge_counts

SPREAD_POWER = 5


class CausalMoELoss(NamedTuple):
    """`total` is the sum of the other fields, which carry their weights."""

    total: Tensor
    task: Tensor
    keep: Tensor
    diversity: Tensor
    gate: Tensor
    probe: Tensor  # trains only the probes of the gate features `full`


def causal_moe_loss(out: CausalMoEOutput, y: Tensor, config: CausalMoEConfig) -> CausalMoELoss:
    y = read_labels("the label tensor y", y, out.logits, out._batch.validated)
    real = torch.ones_like(y, dtype=torch.bool)
    edges = edge_counts(out._plan)
    routing = widen(out.gate)
    errors = _cross_entropy(out.expert_logits, y)  # [B, K]
    task = config.task_weight * masked_mean((routing * errors).sum(1), real)

    keep_rate, corr = mask_stats(widen(out.edge_mask), out._plan)
    misses = masked_mean((keep_rate - config.keep_rate).square(), real & (edges > 0))  # [K]
    load = masked_mean(routing.detach(), real)
    keep = config.keep_weight * (load @ misses if config.keep_average == "load" else misses.mean())

    diversity = config.diversity_weight * diversity_loss(
        corr, real & (edges > 1), config.diversity_margin, config.diversity_hinge == "pair"
    )
    gate = config.gate_weight * _gate_loss(widen(out._gate_probs), errors.detach(), real, config)
    probe = _probe_loss(out, y, real)
    return CausalMoELoss(task + keep + diversity + gate + probe, task, keep, diversity, gate, probe)


def _cross_entropy(logits: Tensor, y: Tensor) -> Tensor:  # [K, B, C], [B] -> [B, K]
    picked = y[:, None] == torch.arange(logits.size(2), device=y.device)
    return -widen(logits).log_softmax(-1).where(picked, 0).sum(-1).T


def _log(p: Tensor) -> Tensor:
    return p.clamp(min=1e-12).log()


def _divergence(p: Tensor, q: Tensor) -> Tensor:
    return (p * (_log(p) - _log(q))).sum(-1)


def _gate_loss(p: Tensor, errors: Tensor, real: Tensor, config: CausalMoEConfig) -> Tensor:
    teacher = (errors / -config.teacher_temperature).softmax(1)
    align = _divergence(p, teacher) if config.align == "gate-teacher" else _divergence(teacher, p)
    entropy = -(p * _log(p)).sum(1)
    uniform = p.new_full(p.shape[1:], 1 / p.size(1))
    sharpened = p**SPREAD_POWER
    sharpened = sharpened / sharpened.sum(1, keepdim=True)
    return (
        masked_mean(align + config.entropy_weight * entropy, real)
        + config.balance_weight * _divergence(uniform, masked_mean(p, real))
        + config.spread_weight * _divergence(uniform, masked_mean(sharpened, real))
    )


def _probe_loss(out: CausalMoEOutput, y: Tensor, real: Tensor) -> Tensor:
    loss = widen(out.logits).new_zeros(())
    if out._label_probe is not None:
        loss = loss + masked_mean(_cross_entropy(out._label_probe, y), real).mean()
    if (probe := out._environment_probe) is not None:
        if (env_id := out._batch.env_id) is None:
            raise ValueError(
                "the model was built with num_environments, but the batch has no env_id"
            )
        known = env_id.flatten() >= 0
        env_id = read_labels("env_id", env_id.clamp(min=0), probe[0], out._batch.validated)
        loss = loss + masked_mean(_cross_entropy(probe, env_id), real & known).mean()
    return loss
