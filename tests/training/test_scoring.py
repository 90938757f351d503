import math

import pytest
import torch

from moefast.training import metrics
from moefast.training.scoring import Scorer


def test_probabilities_go_back_to_the_training_prior():
    values = Scorer("roc_auc", prior=(0.9, 0.1)).values(torch.tensor([[0.0, 0], [0, math.log(9)]]))
    assert values[:, 1].tolist() == pytest.approx([0.1, 0.5])


def test_roc_auc_counts_ties_as_half_and_skips_blanks_and_constant_columns():
    values = torch.tensor([[0.1, 0.5], [0.4, 0.5], [0.4, 0.5], [0.8, 0.5], [0.0, 0.5]])
    y = torch.tensor([[0, 1], [0, 1], [1, 1], [1, 1], [math.nan, 1]])
    assert Scorer("roc_auc", "multilabel").score(values, y) == 3.5 / 4
    assert not Scorer("roc_auc").can_score(torch.ones(4, dtype=torch.int64))


def test_an_error_is_in_the_labels_unit_and_lower_is_better():
    scorer = Scorer("rmse", "regression", (100.0,), (10.0,))
    values = scorer.values(torch.tensor([[1.0], [0.0]]))
    assert values.tolist() == [[110], [100]]
    assert scorer.score(values, torch.zeros(2, 1)) == pytest.approx(50**0.5)
    history = [{"scores": {"val": error}} for error in (3e-6, 1e-6, 2e-6)]
    assert metrics.best_epoch(history, "val", "rmse") is history[1]
    assert [metrics.learning_rate(1, history[:n], 1, "rmse") for n in (2, 3)] == [1, 0.5]
