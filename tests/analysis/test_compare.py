import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from moefast.analysis.comparison import Comparison
from moefast.analysis.markup import TEXT
from moefast.compare import main
from tests.helpers import random_graphs
from tests.runs.test_run import assert_refused, contents

pytest.importorskip("matplotlib", reason="needs the extra `plots`")

QUICK = ["--num-graphs", "55", "--hidden-channels", "4", "--epochs", "1"]


def finished_run(folder, method, dataset, scores, first_seed=0, **options):
    folder.mkdir(parents=True)
    runs = [
        {"seed": first_seed + i, "test": s, "val": 0, "seconds": 90} for i, s in enumerate(scores)
    ]
    options |= {
        "method": method,
        "dataset": dataset,
        "data_seed": 0,
        "seeds": [r["seed"] for r in runs],
    }
    files = {
        "config": {"options": options, "data": {}},
        "metrics": {"metric": options.get("metric", "accuracy"), "runs": runs},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(
            json.dumps({"format": f"run {name}", "version": 1} | content)
        )
    return folder


def test_the_table_of_gathered_runs(tmp_path, capsys):
    runs = tmp_path / "runs"
    for i, arguments in enumerate(
        [
            ("erm", "motif", [0.5]),
            ("erm", "motif", [0.7], 1),
            ("erm", "twitter", [0.4]),
            ("my_own", "motif", [0.9]),
            ("my_own", "twitter", [0.4]),
            ("gsat", "motif", [0.8]),
        ]
    ):
        finished_run(runs / str(i), *arguments)
    assert main([str(runs), "--out", str(tmp_path)]) == 0
    assert "60.0 +- 14.1" in capsys.readouterr().out
    assert (tmp_path / "table.md").read_text("utf-8").splitlines()[2:] == [
        "| my_own | **90.0** | **40.0** | 1.2 | 1.5 / 1.5 |",
        "| erm | 60.0 ± 14.1 | **40.0** | 2.2 | 1.5 / 1.5 |",
        "| gsat | 80.0 | - | - | 1.5 / - |",
    ]
    latex = (tmp_path / "table.tex").read_text()
    assert r"my\_own & \textbf{90.0}" in latex
    assert r"Accuracy (\%)" in latex
    first = next(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [first[k] for k in ("method", "seeds", "mean", "rank", "mean_rank")] == [
        "erm",
        "2",
        "0.6",
        "3",
        "2.25",
    ]
    assert (tmp_path / "table.png").stat().st_size


def test_runs_with_other_options_are_not_averaged(tmp_path):
    folders = [finished_run(tmp_path / str(lr), "erm", "motif", [0.5], lr, lr=lr) for lr in (0, 1)]
    assert Comparison(folders).methods == ["erm", f"erm ({folders[1]})"]


def test_it_trains_resumes_and_passes_over_what_does_not_fit(tmp_path, capsys):
    flags = [*QUICK, "--methods", "erm", "irm", "eerm", "--datasets", "motif", "cfp-motif:fiif"]
    flags += ["--penalty-weight", "7", "--out", str(tmp_path)]
    (tmp_path / "motif/irm").mkdir(parents=True)
    with FileLock(tmp_path / "motif/irm/.lock"):
        assert main(flags) == 0
    errors = capsys.readouterr().err
    assert ("eerm does not fit graph tasks" in errors, "another process" in errors) == (True, True)
    before = contents(tmp_path / "motif/erm")["seed-0"]
    assert main([*flags, "--seeds", "0", "1"]) == 0
    assert contents(tmp_path / "motif/erm")["seed-0"] == before
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [(r["data"], r["method"], r["seeds"]) for r in rows] == [
        (data, method, "2") for data in ("motif", "cfp-motif-FIIF") for method in ("erm", "irm")
    ]
    assert (
        json.loads((tmp_path / "motif/irm/config.json").read_text())["options"]["penalty_weight"]
        == 7
    )


def test_tuning_picks_by_val_and_its_trials_stay_out_of_the_table(tmp_path):
    pytest.importorskip("optuna", reason="needs the extra `tune`")
    assert (
        main(
            [
                *QUICK,
                "--methods",
                "vrex",
                "--dataset",
                "motif",
                "--trials",
                "3",
                "--out",
                str(tmp_path),
            ]
        )
        == 0
    )

    def val(folder):
        return json.loads((folder / "metrics.json").read_text())["runs"][0]["val"]

    assert val(tmp_path / "motif/vrex") == max(map(val, tmp_path.glob("motif/vrex-study/trial-*")))
    assert main([str(tmp_path), "--out", str(tmp_path)]) == 0
    assert len((tmp_path / "table.csv").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "pass --methods"),
        ("nowhere", "no run folder"),
        ("nowhere --methods erm --datasets motif", "no run folder"),
        ("--methods erm irn --datasets motif", "did you mean 'irm'"),
        ("--methods erm --datasets motif motif:length", "choose from basis, size"),
        ("--methods erm --datasets motif --clusters 2", "none of the methods has"),
    ],
)
def test_bad_flags_train_nothing(tmp_path, capsys, flags, message):
    assert_refused(capsys, main([*flags.split(), "--out", str(tmp_path / "out")]), message)
    assert not (tmp_path / "out").exists()


def test_users_text_stays_text_in_the_tables(tmp_path):
    finished_run(tmp_path / "run", "erm", None, [0.5], data="a<b>|*_x_+-[y]--&\n\udcff.csv")
    assert main([str(tmp_path / "run"), "--out", str(tmp_path)]) == 0
    markdown, latex = ((tmp_path / f"table.{end}").read_text("utf-8") for end in ("md", "tex"))
    assert markdown.startswith(r"| method | a\<b\>\|\*\_x\_+-\[y\]--\&??, Accuracy (%) |")
    signs = r"a\textless{}b\textgreater{}\textbar{}\textasteriskcentered{}\_x\_+-[y]-{}-\&??,"
    assert signs in latex
    assert latex.startswith("\\begin{tabular}{lrrr}\n\\toprule\n")


def test_errors_have_the_same_decimals(tmp_path):
    scores = {"erm": [0.009601], "irm": [0.2341, 0.2343]}
    folders = [finished_run(tmp_path / m, m, "motif", s, metric="rmse") for m, s in scores.items()]
    rows = Comparison(folders).table(TEXT).splitlines()[1:]
    assert [row.split()[1:-2] for row in rows] == [["0.00960"], ["0.23420", "+-", "0.00014"]]


def test_several_files_are_told_apart_by_name_and_content(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    files = ["assay.v1.pt", "assay.v2.pt", "other/assay.v2.pt"]
    for file in files:
        torch.save(random_graphs(3, sizes=[4] * 30), file)
    earlier = finished_run(tmp_path / "earlier", "irm", "motif", [0.5])
    flags = ["--methods", "erm", *QUICK[2:], "--split", "random", "--out", "out", "--data"]

    (tmp_path / "bad.pt").write_text("no graphs")
    assert_refused(capsys, main([*flags, files[0], "bad.pt"]), "bad.pt")
    assert_refused(capsys, main([*flags, *files, "--target", "nothing"]), "erm on assay.v1: ")
    assert not (tmp_path / "out").exists()

    assert main([*flags, *files, str(earlier)]) == 0
    rows = csv.DictReader((tmp_path / "out/table.csv").read_text().splitlines())
    titles = ["motif", "assay.v1", "assay.v2", "assay.v2 (out/assay.v2-2/erm)"]
    assert [row["data"] for row in rows] == titles

    shutil.copy(files[0], "renamed.pt")
    assert main([*flags, "renamed.pt", "--seeds", "1"]) == 0
    (column,) = Comparison([Path("out/assay.v1/erm"), Path("out/renamed/erm")]).columns.values()
    assert [list(cell.runs) for cell in column.cells.values()] == [[0, 1]]


def test_in_distribution_columns_leave_the_mean_rank_alone(tmp_path, capsys):
    for method, test, id_test in (("erm", 0.5, 0.9), ("irm", 0.6, 0.8)):
        path = finished_run(tmp_path / f"runs/m-{method}", method, "motif", [test]) / "metrics.json"
        path.write_text(path.read_text().replace('"val"', f'"id_test": {id_test}, "val"'))
        finished_run(tmp_path / f"runs/t-{method}", method, "twitter", [test])
    assert main([str(tmp_path / "runs"), "--in-distribution", "--out", str(tmp_path)]) == 0
    assert "twitter has no in-distribution test split" in capsys.readouterr().err
    header, _, *rows = (tmp_path / "table.md").read_text("utf-8").splitlines()
    assert header.startswith("| method | motif, ID, Accuracy (%) | motif, Accuracy (%) | twitter")
    assert rows == [
        "| irm | 80.0 | **60.0** | **60.0** | 1.0 | 1.5 / 1.5 |",
        "| erm | **90.0** | 50.0 | 50.0 | 2.0 | 1.5 / 1.5 |",
    ]
    first = next(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert (first["data"], first["split"], first["mean"]) == ("motif", "id_test", "0.9")
