import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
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
