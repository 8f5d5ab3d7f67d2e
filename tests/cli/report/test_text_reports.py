from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from parity.cli.report import exports
from parity.store.host.actions import code


class Rendered(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_markdown_shows_each_status_and_keeps_text_as_text(troubled):
    written = troubled.parity("report", "--markdown", "-", expect=0).out
    page = Rendered(written)
    assert not {"img", "script", "h1", "em", "a"} & set(page.tags)
    assert page.tags.count("td") == 4 * 4 and "\x1b" not in written and "\n::" not in written
    for text in (
        "1 row failing",
        "stale",
        "not-run",
        "position 3",
        "parity review",
        "<img src=x onerror=alert(1)>|`*_",
    ):
        assert text in page.text


def test_markdown_is_cut_to_fit_a_comment(troubled, monkeypatch):
    monkeypatch.setattr(exports, "LIMIT", 700)
    written = troubled.parity("report", "--markdown", "-", expect=0).out
    assert len(written) < 800 and "1 row failing" in written and "cut for length" in written


def test_junit_passes_only_a_fresh_pass(troubled):
    troubled.write("models/broken.toml", "[")
    troubled.parity("report", "--junit", "out/junit.xml", expect=0)
    root = ElementTree.parse(troubled.root / "out/junit.xml").getroot()
    cases = {
        case.get("name"): [each.tag for each in case if each.tag != "system-out"] for case in root.iter("testcase")
    }
    expected = {"dump": [], "old": ["skipped"], "cuda": ["skipped"], "mine": ["failure"], "row": ["error"]}
    assert expected.items() <= cases.items()
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["10", "1", "1", "7"]
    assert "onerror=alert(1)" in next(root.iter("failure")).text


def test_a_fresh_clone_reports_a_finding_from_its_committed_receipt(team, tmp_path):
    finding = team.fail(wrong_at=4)
    team.commit()
    team.git("clone", "-q", team.root, tmp_path / "clone")
    clone = team.at(tmp_path / "clone")
    clone.parity("report", "--html", "r.html", "--markdown", "r.md", "--junit", "r.xml", expect=0)
    assert all(finding in clone.read(name) and "position 4" in clone.read(name) for name in ("r.html", "r.md", "r.xml"))


def test_every_report_says_self_reviewed(project):
    project.write("specs/policy.toml", "self_review = true")
    assert all(
        "self-reviewed" in project.parity("report", form, "-").out for form in ("--html", "--markdown", "--junit")
    )


def test_an_empty_workspace_has_a_report_and_a_bad_destination_is_named(empty):
    assert "No rows yet" in empty.parity("report", "--html", "-", expect=0).out
    assert "is a folder" in empty.parity("report", "--html", "models", expect=2).err
    assert "--html FILE" in empty.parity("report", expect=2).err


def test_only_an_underscore_that_could_be_markup_is_escaped():
    page = Rendered(written := code("x86_64 _a_ __b__"))
    assert "x86_64" in written and page.tags == ["p", "code"] and page.text.strip() == "x86_64 _a_ __b__"


def test_two_reports_sent_to_stdout_are_both_printed(empty, monkeypatch):
    monkeypatch.setattr("parity.cli.report.data.now", lambda: "2026-01-01T00:00:00+00:00")  # JUnit holds the time
    alone = [empty.parity("report", form, "-", expect=0).out for form in ("--markdown", "--junit")]
    assert empty.parity("report", "--junit", "-", "--markdown", "-", expect=0).out == "".join(alone)
    assert "cannot go to -" in empty.parity("report", "--junit", "-", "--json", expect=2).json["error"]


@pytest.mark.parametrize("second", ["r.txt", "models/../r.txt", "link.txt"])
def test_two_reports_cannot_share_a_file(empty, second):
    old = empty.write("r.txt", "old")
    (empty.root / "link.txt").symlink_to(old)
    done = empty.parity("report", "--html", "r.html", "--markdown", "r.txt", "--junit", second, expect=2)
    assert "both be written to r.txt" in done.err
    assert old.read_text() == "old" and not (empty.root / "r.html").exists()


def test_a_report_in_the_repository_makes_no_pass_stale(team):
    team.run(target="cpu", expect=0)
    team.parity("report", "--html", "report.html", "--junit", "results/junit.xml", expect=0)
    assert team.status("tiny", "cpu") == "passing"
