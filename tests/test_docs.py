"""The docs say what the product does."""

import re
import sys
from types import ModuleType

import pytest

from parity.run.executor import EXECUTORS
from parity.store.workspace.row_kind import ROW_KINDS
from testkit.project import CHECKOUT

README = CHECKOUT / "README.md"
PAGES = sorted((CHECKOUT / "docs").rglob("*.md"))
EXTENDING = CHECKOUT / "docs/contributing/extending.md"


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def block(page, language, words):
    """Return the page's one block of code that holds these words."""
    [found] = (each for each in re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text()) if words in each)
    return found


def register_example(class_name, registry, monkeypatch):
    """Load a class from the page on extending parity, and register it with the line that the page gives."""
    [(name, path)] = eval("{" + block(EXTENDING, "python", f":{class_name}") + "}").items()
    module = ModuleType(path.partition(":")[0])
    exec(block(EXTENDING, "python", f"class {class_name}"), vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(registry, name, path)


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"({page.relative_to(CHECKOUT)})" not in README.read_text()] == []


def test_the_readmes_failure_is_what_parity_prints(shipped):
    command, *quoted = block(README, "console", "$ parity run").removesuffix("...\n").splitlines()
    assert shipped.parity(*command.split()[2:], expect=1).out.splitlines()[: len(quoted)] == quoted


def test_the_python_example_runs(shipped, monkeypatch):
    monkeypatch.chdir(shipped.root)
    exec(block(CHECKOUT / "docs/guides/python.md", "python", "parity.check"), names := {})
    assert names["checked"].verdict == "pass"


def test_the_example_executor_runs_a_job(team, monkeypatch):
    register_example("NiceExecutor", EXECUTORS, monkeypatch)
    assert team.run("--executor", "nice:1", expect=0)["verdict"] == "pass"


def test_the_example_kind_of_row_passes_and_fails(empty, monkeypatch):
    register_example("GreetingRow", ROW_KINDS, monkeypatch)
    empty.write("models/hello.toml", block(EXTENDING, "toml", 'kind = "greeting"'))
    empty.write("greeting.txt", "hello\n")
    empty.parity("run", "hello", expect=0)
    empty.write("greeting.txt", "goodbye\n")
    assert "the file says goodbye" in empty.parity("run", "hello", expect=1).out
