import json

import pytest

from parity.errors import BadInput
from parity.store.host import actions


@pytest.fixture
def runner(monkeypatch, tmp_path):
    for name in ("GITHUB_REF", "GITHUB_SERVER_URL", "GITHUB_WORKSPACE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_REPOSITORY", "acme/bench")
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event.json"))
    return tmp_path / "event.json"


def test_an_annotation_names_its_place():
    assert actions.annotation("notice", "hello") == "::notice::hello"
    assert (
        actions.annotation("error", "no", file="a.yaml", line=3, title="t") == "::error file=a.yaml,line=3,title=t::no"
    )


def test_text_cannot_end_an_annotation_or_start_another():
    line = actions.annotation("warning", "50%0A\r\n::stop-commands::x\x1b[2J", file="a,line=1::b\n", title="##[x]")
    assert line == r"::warning file=a%2Cline=1%3A%3Ab%0A,title=##\[x]::50%250A%0D%0A::stop-commands::x\x1b[2J"


@pytest.mark.parametrize(
    ("event", "number"),
    [
        ({"pull_request": {"number": 7}}, 7),
        ({"issue": {"number": 8, "pull_request": {}}}, 8),
        ({"issue": {"number": 8}}, None),
        ({"ref": "refs/heads/main"}, None),
        ({"pull_request": None}, None),
        ([], None),
    ],
)
def test_the_number_comes_from_the_event(runner, event, number):
    runner.write_text(json.dumps(event))
    assert actions.pull_request_number() == number


def test_the_ref_serves_where_the_event_has_no_number(runner, monkeypatch):
    runner.write_text("{}")
    monkeypatch.setenv("GITHUB_REF", "refs/pull/12/merge")
    assert actions.pull_request_number() == 12
    assert actions.repository_url() == "https://github.com/acme/bench"


def test_a_damaged_event_is_named(runner):
    runner.write_text("{")
    with pytest.raises(BadInput, match=r"event\.json is not valid JSON"):
        actions.pull_request_number()


def test_nothing_is_read_outside_actions(runner, monkeypatch):
    runner.write_text('{"pull_request": {"number": 7}}')
    monkeypatch.delenv("GITHUB_ACTIONS")
    assert (actions.in_actions(), actions.pull_request_number(), actions.repository_url()) == (False, None, None)


def test_paths_are_relative_to_the_checkout(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path / "sub")
    assert actions.checkout_path(tmp_path / "sub" / "log.yaml") == "sub/log.yaml"
