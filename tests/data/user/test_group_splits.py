"""Split sizes, random scaffolds and folds."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moefast.data.user.group_splits import deal
from tests.data.own import dataset_of, parts_of, table_with
from tests.molecules import GROUPS, ROWS

pytest.importorskip("rdkit")
EVERY_ROW = list(range(len(ROWS)))


def sizes_of(dataset):
    return {name: len(rows) for name, rows in dataset.splits.items()}


def assert_groups_are_whole(dataset, group_of):
    groups = [{group_of(row) for row in rows} for rows in parts_of(dataset).values()]
    assert sum(map(len, groups)) == len(set().union(*groups))


def ring_of(row):
    return row // len(GROUPS)


@given(st.lists(st.integers(1, 200), min_size=5, max_size=40), st.integers(2, 5))
def test_dealt_parts_differ_by_at_most_a_group(sizes, count):
    groups = torch.repeat_interleave(torch.tensor(sizes))
    part = deal(groups, [1] * count, np.random.default_rng(0))
    assert len(torch.stack([groups, part]).unique(dim=1).T) == len(sizes)
    rows = part.bincount(minlength=count)
    assert rows.min() > 0
    assert rows.max() - rows.min() <= max(sizes)


@pytest.mark.parametrize("split", ["scaffold", "random-scaffold", "random", "year"])
@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([50, 25, 25], {"train": 24, "val": 12, "test": 12}),
        (["75%", "25%", "0"], {"train": 36, "val": 12}),
        ([0.5, 0.125, 0.125, 0.125, 0.125], {"train": 24, "val": 6, "test": 6, "id_val": 6}),
    ],
)
def test_split_sizes(tmp_path, split, sizes, expected):
    table = table_with(tmp_path, year=[2000 + ring_of(row) for row in EVERY_ROW])
    dataset = dataset_of(table, split, split_sizes=sizes)
    assert sizes_of(dataset) == expected | ({"id_test": 6} if len(sizes) == 5 else {})
    assert sorted(torch.cat([*dataset.splits.values()]).tolist()) == EVERY_ROW
    if split != "random":
        assert_groups_are_whole(dataset, ring_of)


def test_only_random_scaffolds_follow_the_data_seed(tmp_path):
    def test_sets(split):
        datasets = (dataset_of(table_with(tmp_path), split, data_seed=seed) for seed in range(4))
        return {tuple(parts_of(dataset)["test"]) for dataset in datasets}

    assert len(test_sets("scaffold")) == 1
    assert len(test_sets("random-scaffold")) > 1
    assert "random-scaffold" in " ".join(dataset_of(table_with(tmp_path), data_seed=1).notes)


@pytest.mark.parametrize("split", [None, "random", "lab"])
def test_folds_test_every_row_once(tmp_path, split):
    labs = [f"lab {row % 7}" for row in EVERY_ROW]
    table, tested = table_with(tmp_path, lab=labs), []
    for fold in range(4):
        dataset = dataset_of(table, split, folds=4, fold=fold)
        assert sorted(torch.cat([*dataset.splits.values()]).tolist()) == EVERY_ROW
        tested += dataset.splits["test"].tolist()
        if split == "random":
            assert dataset.graphs.y[dataset.splits["test"]].tolist().count(1) == 6
        else:
            assert_groups_are_whole(dataset, labs.__getitem__ if split else ring_of)
            assert dataset.num_environments > 1
    assert sorted(tested) == EVERY_ROW


def test_a_column_of_fold_numbers_is_followed(tmp_path):
    table = table_with(tmp_path, fold=[ring_of(row) % 4 for row in EVERY_ROW])
    tested = dataset_of(table, "fold", folds=4, fold=2).splits["test"].tolist()
    assert tested == [row for row in EVERY_ROW if ring_of(row) % 4 == 2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split_sizes": [80, 20]}, "shares of train, val and test"),
        ({"split_sizes": [80, 10, 20]}, "add up to 1 or 100"),
        ({"split_sizes": [90, 0, 10]}, "above 0"),
        ({"split_sizes": ["nan", 10, 10]}, "add up"),
        ({"split_sizes": ["most", 10, 10]}, "takes numbers"),
        ({"split_sizes": [80, 10, 10], "split": "part"}, "names each row's part"),
        ({"split_sizes": [80, 10, 10], "folds": 4, "fold": 0}, "tests 25% of the rows"),
        ({"folds": 9, "fold": 0}, "needs 9 groups, and there are 8"),
        ({"folds": 4, "fold": 4}, "counts from 0"),
        ({"folds": 4}, "pick one with --fold"),
        ({"folds": 4, "fold": 0, "split": "size"}, "follow no order"),
    ],
)
def test_refusals(tmp_path, options, cause):
    columns = {"part": ["train", "train", "val", "test"] * 12} if "part" in options.values() else {}
    with pytest.raises(ValueError, match=cause):
        dataset_of(table_with(tmp_path, **columns), **options)
