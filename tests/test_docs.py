"""The docs say what the product does."""

import re

import pytest
from tests.support.reference import PAGE, reference

from testkit.project import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_command_reference_is_current():
    assert PAGE.read_text() == reference(), "run `python -m tests.support.reference`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_python_example_runs(shipped, monkeypatch):
    [example] = re.findall(r"(?s)```python\n(.*?)```", (CHECKOUT / "docs/python.md").read_text())
    monkeypatch.chdir(shipped.root)
    exec(example, names := {})
    assert names["checked"].verdict == "pass"
