"""The manual's code runs: docstrings, pages and examples."""

import doctest
import os
import re
import runpy
import subprocess
import sys

import matplotlib
import pytest
from conftest import ROOT

import gpureg

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The demo is left out for its size: it times a large batch beside eager torch.
EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if path.stem not in ("demo", "flights")]
PUBLIC = {name: getattr(gpureg, name) for name in gpureg.__all__ if name != "plot"}
PUBLIC |= {f"plot.{name}": getattr(gpureg.plot, name) for name in ("loss", "cv", "fit", "coefficients")}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)  # gpureg need not be installed
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_has_an_example(name):
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(PUBLIC[name], name, globs={}):
        runner.run(test)
    assert runner.tries and not runner.failures


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    text = page.read_text()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example, capsys):
    if "LocalCluster" in example.read_text():  # its workers import the main module again
        printed = subprocess.check_output([sys.executable, example], text=True)
    else:
        runpy.run_path(str(example), run_name="__main__")
        printed = capsys.readouterr().out
    assert printed
