import math

import pytest
import torch
from sklearn import metrics as sk

from moefast.training import metrics
from moefast.training.measures import METRICS
from moefast.training.scoring import Scorer, format_scores, merit

PEERS = {
    "accuracy": sk.accuracy_score,
    "balanced_accuracy": sk.balanced_accuracy_score,
    "mcc": sk.matthews_corrcoef,
    "roc_auc": sk.roc_auc_score,
    "pr_auc": sk.average_precision_score,
    "rmse": lambda *pair: sk.mean_squared_error(*pair) ** 0.5,
    "mae": sk.mean_absolute_error,
    "r2": sk.r2_score,
}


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


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("name", METRICS)
def test_a_metric_of_repeated_rows_is_that_of_scikit_learn(name, classes):
    random, reads = torch.Generator().manual_seed(classes), METRICS[name].reads
    counts = torch.randint(3, (4, 60), generator=random)
    values = torch.randint(1, 9, (60, classes), generator=random).double() / 8  # with ties
    y = torch.randint(classes, (60,), generator=random)
    scorer, predicted, labels = Scorer(name), values.argmax(1), y
    if reads == "amounts":
        scorer, y = Scorer(name, "regression", (3.0,), (2.0,)), y[:, None].float()
        values, predicted, labels = values[:, :1], values[:, 0], 2 * labels + 3
    elif reads == "probabilities":
        predicted = values if classes > 2 else values[:, 1]
        labels = torch.eye(classes)[y] if classes > 2 else y
    samples = [torch.repeat_interleave(each) for each in counts]
    wanted = [PEERS[name](labels[rows].numpy(), predicted[rows].numpy()) for rows in samples]
    assert scorer.by_column(values, y, counts.double()).mean(1).tolist() == pytest.approx(wanted)
    assert scorer.score(values[samples[0]], y[samples[0]]) == pytest.approx(wanted[0])


def test_equal_labels_define_only_accuracy_and_errors_and_a_constant_answer_has_no_correlation():
    def defined(name):
        if METRICS[name].reads == "amounts":
            return Scorer(name, "regression", (0.1,), (0.7,)).can_score(torch.full((7, 1), 0.3))
        return Scorer(name).can_score(torch.ones(7, dtype=torch.int64))

    assert list(filter(defined, METRICS)) == ["accuracy", "rmse", "mae"]
    assert Scorer("mcc").score(torch.tensor([[0.9, 0.1]] * 2), torch.tensor([0, 1])) == 0


def test_only_errors_are_better_when_lower_and_only_shares_are_in_percent():
    assert [name for name in METRICS if merit(name, 0.2) > merit(name, 0.4)] == ["rmse", "mae"]
    shown = [format_scores(name, [0.25]) for name in ("pr_auc", "mcc", "r2", "mae")]
    assert shown == ["25.0", "0.250", "0.250", "0.2500"]
