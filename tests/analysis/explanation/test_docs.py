"""The generated pages are current, and the guides' examples run."""

import doctest
import re
import runpy

import pytest

from tests.support import ROOT

GUIDES = [ROOT / "kernels/README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]


def test_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["build_pages"]()
    stale = [name for name, text in pages.items() if (ROOT / "docs" / name).read_text(encoding="utf-8") != text]
    assert not stale, "run `python docs/generate.py`"


def test_kernel_reference_opens_with_core_ops_and_omits_private_modules():
    names = re.findall(r"(?m)^### (.+)", (ROOT / "docs/kernels.md").read_text(encoding="utf-8"))
    assert [name.partition(".")[2] for name in names[:5]] == ["conv", "batch_norm", "prelu", "add", "softmax"]
    assert len(names) == len(set(names))
    assert [name for name in names if name.startswith("_")] == []


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_examples_run(page):
    failed, attempted = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert attempted and not failed


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
