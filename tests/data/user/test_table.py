"""Tables of SMILES and their labels."""

import gzip
import re

import pytest
import torch

from moefast.data.user.labels import read_targets
from tests.data.own import config_of, dataset_of, records_of
from tests.molecules import ROWS, write_table


def relabelled(no, yes):
    return lambda text: text.replace(",0\n", f",{no}\n").replace(",1\n", f",{yes}\n")


SAVED = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: "sep=;\n" + text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "letter case": lambda text: text.replace("id,smiles,label", "ID,SMILES,Label"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n,,\n\n"),
    "a title": lambda text: "Screen 7, by SMILES,,\nSMILES\n\n" + text,
    "spaces": lambda text: text.replace(",", " , ").replace("\n", " \n "),
    "quotes and spaces": lambda text: re.sub(r"[^,\n]+", r' "\g<0>" ', text),
    "trailing commas": lambda text: text.replace("\n", ",\n"),
    "a repeated header": lambda text: text.replace("M9,", "id,smiles,label\nM9,"),
    "floats": relabelled("0.0", "1.0"),
    "decimal commas": lambda text: (
        relabelled("0.0", "1.0")(text).replace(",", ";").replace(".", ",")
    ),
    "words": relabelled("inactive", "active"),
    "words in any case": lambda text: relabelled("No", "yes")(text).replace("No\n", "NO\n", 3),
    "booleans": relabelled("FALSE", "TRUE"),
    "signs": relabelled("-1", "+1"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    clean = write_table(tmp_path / "clean.csv")
    (saved := tmp_path / "saved.csv").write_bytes(SAVED[name](clean.read_text()).encode())
    dataset = dataset_of(saved)
    assert dataset.graphs.y.tolist() == [label for *_, label in ROWS]
    assert dataset.source == dataset_of(clean).source  # which holds a hash of graphs and splits


def test_a_gzipped_table_with_its_own_names(tmp_path):
    plain = write_table(tmp_path / "a.csv", header=("Ref", "Drawn as", "Kills"))
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(plain.read_bytes()))
    dataset = dataset_of(path, target=["kills"], smiles_column="drawn as")
    assert dataset.schema.targets.names == ["Kills"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header with a column called 'smiles'"),
        (b"CCO,1\nCCN,0\n", "starts with 'CCO,1'.*--smiles-column"),
        (b"smiles,y\n", "no rows below its header"),
        (b"smiles,y\nCCO,1,5\n", "line 2: it has 3 cells, and the header 2"),
        (b'{"smiles": "CCO", "y": 1}\n', "holds JSON"),
        (b'[\n {"smiles": "CCO"}]', "holds JSON"),
        (gzip.compress(b"smiles"), "not text, but gzipped"),
        (b"smiles,a,b\nC,1,0\nsmiles,b,a\nC,1,0\n", "line 3 is a second header"),
        (
            b"smiles,y,y\nCCO,1.5,0\n",
            r"several columns could hold the labels.*'y \(1\)', 'y \(2\)'",
        ),
        (b"acid_smiles,base_smiles\nC,N\n", "SMILES in 'acid_smiles', 'base_smiles'"),
        (b"smiles,y\nCCO,caf\xe9\n", r"not UTF-8 text \(line 2\).*--encoding"),
        ("smiles,y\nCCO,1\n".encode("utf-16-le"), "not UTF-8"),
        (b"smiles,name\nCCO,ethanol\n", "no column holds labels"),
        (b"smiles,a,b\nCCO,1,2.5\nCCN,0,3\n", "several columns could hold the labels.*'a', 'b'"),
        (b"smiles,y\nCCO,2.5\nCCN,>10\n", "'>10' in line 3, which is no number"),
        (b"smiles;y\nCCO;1,234\nCCN;5,678\n", "'1,234' in line 2, whose comma may mark"),
        (b"smiles;y\nCCO;1.234\nCCN;12,5\n", "'12,5' in line 3, whose comma may mark"),
        (b"smiles,y\nCCO,1\nCCN,1\n", "needs 2 to 1000 classes, and has 1"),
        (b"smiles,y\nCCO,1\nCCN,0\n", "training needs 10 graphs"),
        (b"smiles,y\nethanol,1\nwater,0\n", "2 of 2 rows cannot be read, the first being line 2"),
    ],
)
def test_an_unclear_file_is_refused_with_its_cause(tmp_path, content, message):
    (path := tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        dataset_of(path)


def targets_of(tmp_path, *columns, task=None):
    header = ["smiles", *(f"t{i}" for i in range(len(columns)))]
    rows = [("C", *cells) for cells in zip(*columns, strict=True)]
    records = records_of(write_table(tmp_path / "a.csv", rows, header))
    return read_targets(records, config_of(target=header[1:], task=task), [])


def test_amounts_are_regression_unless_the_user_says_otherwise(tmp_path):
    targets, y = targets_of(tmp_path, [0.5, "", -2, "1e1"])
    assert (targets.task, y.nan_to_num(99).tolist()) == ("regression", [[0.5], [99], [-2], [10]])
    assert targets_of(tmp_path, range(40))[0].task == "regression"
    assert targets_of(tmp_path, [0.5, 1.5] * 9, task="classification")[0].classes == [
        ["0.5", "1.5"]
    ]
    with pytest.raises(ValueError, match="30 different values in 300 rows: pass --task"):
        targets_of(tmp_path, list(range(30)) * 10)


def test_a_float_column_becomes_classes_only_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="taken as classes; pass --task regression"):
        targets, y = targets_of(tmp_path, [2.0, 10.0, 1.0] * 4)
    assert (targets.classes, y[:3].tolist()) == ([["1", "2", "10"]], [1, 2, 0])


def test_spellings_of_a_class_are_one_and_a_likely_typo_is_reported(tmp_path):
    with pytest.warns(UserWarning, match=r"'shutt' in line 14 is a class of its own"):
        _, y = targets_of(tmp_path, ["caf\u00e9", "CAFE\u0301", "shut"] * 4 + ["shutt"])
    assert y[:3].tolist() == [0, 0, 1]


def test_binary_columns_with_blanks(tmp_path):
    targets, y = targets_of(tmp_path, [1, "", 0], ["toxic", "non-toxic", "NA"])
    assert (targets.task, targets.classes) == ("multilabel", [["0", "1"], ["non-toxic", "toxic"]])
    assert y.nan_to_num(9).tolist() == [[1, 1], [9, 0], [0, 9]]


def test_an_invalid_smiles_is_reported_with_its_line_and_left_out(tmp_path):
    rows = [("a", "C1CC", 1), ("b", "CC O", 0), ("c", "", 1), ("d", "CN(C)(C)C", 0), ("e", "C", "")]
    with pytest.warns(UserWarning, match="is left out") as caught:
        dataset = dataset_of(write_table(tmp_path / "a.csv", rows + ROWS))
    causes = ["invalid SMILES 'C1CC'", "'CC O'", "is blank", "valence", "no label"]
    for line, (warning, cause) in enumerate(zip(caught, causes, strict=True), 2):
        assert re.match(f"line {line} .*{cause}", str(warning.message))
    assert sorted(torch.cat(list(dataset.splits.values())).tolist()) == list(range(5, 53))


def test_the_metric_and_the_balancing_follow_from_the_labels(tmp_path):
    def of(labels):
        rows = [
            (name, smiles, label) for (name, smiles, _), label in zip(ROWS, labels, strict=True)
        ]
        dataset = dataset_of(write_table(tmp_path / "a.csv", rows), "random")
        return dataset.metric, dataset.imbalanced

    assert of([0, 1] * 24) == ("roc_auc", False)
    assert of([0, 0, 0, 0, 0, 1] * 8) == ("roc_auc", True)
    assert of("abc" * 16) == ("accuracy", False)
    assert of([0.1, 0.7] * 24) == ("rmse", False)


def test_splits_by_scaffold_size_and_column(tmp_path):
    rows = [(*row, 2000 + i // 4, "Test" if i % 4 else "train") for i, row in enumerate(ROWS)]
    path = write_table(tmp_path / "a.csv", rows, ("id", "smiles", "label", "year", "part"))

    def groups(split, key):
        splits = dataset_of(path, split).splits
        return [{key(row) for row in splits[name].tolist()} for name in ("train", "val", "test")]

    train, val, test = groups("scaffold", lambda row: row // 6)
    assert len(train | val | test) == len(train) + len(val) + len(test)
    sizes = records_of(path).graphs.node_ptr.diff().tolist()
    for train, val, test in (
        groups("size", sizes.__getitem__),
        groups("year", lambda row: row // 4),
    ):
        assert max(train) < min(val) <= max(val) < min(test)
    with pytest.raises(ValueError, match="one class"):
        dataset_of(path, "part")  # its training rows are all even
    choices = "scaffold, size, random, random-scaffold, a path or a column"
    with pytest.raises(ValueError, match=f"{choices}: no column is"):
        dataset_of(path, "time")


def test_a_column_that_names_the_splits_is_found(tmp_path):
    names = ["train"] * 30 + ["Valid"] * 8 + ["TEST"] * 10
    rows = [(*row, name) for row, name in zip(ROWS, names, strict=True)]
    path = write_table(tmp_path / "a.csv", rows, ("id", "smiles", "label", "Split"))
    assert dataset_of(path).splits["val"].tolist() == list(range(30, 38))
    path.write_text(path.read_text().replace("Valid", "tset", 1))
    with pytest.raises(ValueError, match="has 'tset' in line 32"):
        dataset_of(path)
