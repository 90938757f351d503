import math

import pytest
import torch
import torch.nn.functional as F

from moefast import CausalMoE
from moefast.models import tasks
from tests.helpers import random_batch


def test_a_blank_label_has_no_loss_and_no_gradient():
    logits = torch.tensor([[[0.0, 5.0, 2.0]]], requires_grad=True)
    y = torch.tensor([[1.0, math.nan, 0.0]])
    assert tasks.errors("regression", logits, y).item() == 2.5
    error = tasks.errors("multilabel", logits, y)
    assert error.item() == pytest.approx((math.log(2) + math.log1p(math.e**2)) / 2)
    assert torch.autograd.grad(error, logits)[0][0, 0].sign().tolist() == [-1, 0, 1]


def test_logit_adjustment_adds_the_batchs_log_prior():
    batch, model = random_batch(3), CausalMoE(3, 3, 1, 4, logit_adjustment=True)
    y, out = torch.tensor([0, 0, 0, 0, 1, 1, 2]), model(batch)
    expected = F.cross_entropy(out.logits + torch.tensor([4 / 7, 2 / 7, 1 / 7]).log(), y)
    torch.testing.assert_close(model.loss(out, y).task, expected)


@pytest.mark.parametrize(
    ("task", "y", "message"),
    [
        ("multilabel", torch.full((7, 2), 0.5), "holds 0.5, which multilabel cannot take"),
        ("regression", torch.full((7, 2), math.inf), "holds inf"),
        ("regression", torch.zeros(7), r"must have shape \[7, 2\]"),
    ],
)
def test_bad_labels(task, y, message):
    model = CausalMoE(3, 2, 2, 4, task=task)
    with pytest.raises(ValueError, match=message):
        model.loss(model(random_batch(3)), y)
