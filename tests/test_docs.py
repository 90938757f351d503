import importlib
import inspect
import re
import shutil
from operator import attrgetter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    if page.name != "new-method.md"  # whose blocks build on each other, in a test of its own
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.usefixtures("registries")
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "MUTAG" in EXAMPLES[name]:  # in place of PyG's download
        shutil.unpack_archive(request.getfixturevalue("raw") / "mutag/MUTAG.zip", "data/MUTAG")
        Path("data/MUTAG/MUTAG").rename("data/MUTAG/raw")
    namespace = {}
    exec(EXAMPLES[name], namespace)
    assert namespace.keys() - {"__builtins__"}


@pytest.mark.parametrize("part", ["", ".ops", ".nn", ".transforms", ".data", ".training"])
def test_the_api_reference_matches_the_code(part):
    package = importlib.import_module(f"moefast{part}")
    page = (ROOT / "docs/api.md").read_text("utf-8")
    section = page.split(f"## `moefast{part}`")[1].split("\n## ")[0]
    cells = " ".join(re.findall(r"^\| (.*?) \|", section, re.M))
    listed = dict(re.findall(r"`([\w.]+)(\(.*?\))?`", cells))
    public = {name for name in package.__all__ if not inspect.ismodule(getattr(package, name))}
    assert {name.partition(".")[0] for name in listed} == public
    for name, written in listed.items():
        if written:
            parameters = inspect.signature(attrgetter(name)(package)).parameters.values()
            bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
            assert written.replace('"', "'") == str(bare), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles}
