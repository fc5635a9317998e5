"""The examples in the manual and the docstrings run, and its generated pages are current."""

import doctest
import importlib
import pkgutil
import re

import pytest
import torch

import regkernels as rk
from bench import report
from docs import api

from .support.backends import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [*filter(extract_examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, request):
    request.addfinalizer(rk.disable)
    namespace = {}
    for example in extract_examples(page):
        exec(compile(example, page.name, "exec"), namespace)
    assert namespace["rk"] is rk


@parametrize_pages
def test_link_targets_exist(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(rk.__path__, "regkernels.")]
    modules = [rk, *(importlib.import_module(name) for name in names if "._" not in name)]
    results = [doctest.testmod(module, extraglobs={"rk": rk, "torch": torch}) for module in modules]
    assert sum(result.attempted for result in results) > 50
    assert sum(result.failed for result in results) == 0


def test_api_page_is_current_and_complete():
    assert api.PAGE.read_text() == api.generate_page(), "run `make docs`"
    for name in set(rk.__all__) - {"nn", "augment", "compat", "reference"}:
        assert f"### `rk.{name}`" in api.generate_page()


@parametrize_pages
def test_tables_match_committed_results(page):
    assert report.fill_tables(page.read_text()) == page.read_text(), "run `make docs`"
