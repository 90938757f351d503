"""The `Example:` of every public name runs, with that name, `torch` and `moefast` imported."""

import doctest
import inspect
from importlib import import_module

import pytest
import torch

import moefast
from moefast.runs.inference import Run

PACKAGES = [f"moefast{part}" for part in ("", ".ops", ".nn", ".transforms", ".data", ".training")]
PUBLIC = {  # a name that two packages export is listed once
    value: f"{package}.{name}"
    for package in reversed(PACKAGES)
    for name in import_module(package).__all__
    if not inspect.ismodule(value := getattr(import_module(package), name))
} | {Run.evaluate: "Run.evaluate"}


@pytest.mark.usefixtures("registries")
@pytest.mark.parametrize(("value", "name"), PUBLIC.items(), ids=PUBLIC.values())
def test_the_example_runs(value, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "moefast": moefast, name.rpartition(".")[2]: value}
    test = doctest.DocTestParser().get_doctest(value.__doc__ or "", names, name, None, 0)
    assert test.examples, f"give {name} an Example: in its docstring"
    report = []
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, _ = doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=report.append)
    assert not failed, "".join(report)
