import codecs
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from parity.changelog import edit
from parity.changelog.check import ChangelogCheck
from parity.changelog.configs import Base, read_masters
from parity.changelog.document import Document
from parity.changelog.links import PullRequest

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=100)
PULL = "https://github.com/acme/bench/pull/"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("\n  - a\n  - b\n  - 'a'\n  - a", "\n  - a\n  - b"),
        ("\n  - a\n  - a  # why", "\n  - a\n  # why"),
        (" [a, a, b,a ]", " [a, b ]"),
        (" [a,  # one, two\n    a]", " [a  # one, two\n    ]"),
        ("\n  - &k a\n  - *k", "\n  - &k a"),
        (" &keys [a, a]", None),
        ("\n  - a\n  -\n    a", None),
    ],
)
def test_fix_removes_duplicates_where_that_is_safe(bench, before, after):
    bench.write("a: {}\nb: {}\n", "configs.yaml")
    entry = "- description: x\n  config-keys:{}\n  pr-link: " + PULL + "7\n"
    bench.write(entry.format(before))
    assert bench.run("check", "--fix") == (0 if after else 1)
    assert bench.read() == entry.format(after or before)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f" '{PULL}3/files'  # c", f" '{PULL}7'  # c"),
        (f"\n    {PULL}XXX", f"\n    {PULL}7"),
        (f" >-\n    {PULL}3", f" >-\n    {PULL}7"),
        (" TBD", f" {PULL}7"),
        (' ""', f" {PULL}7"),
        ("", f" {PULL}7"),
    ],
)
def test_fix_rewrites_only_the_link(bench, before, after):
    entry = "- config-keys: [wren-fp4-trt]\n  pr-link:{}\n  description: x\n"
    bench.write(entry.format(before))
    assert len(bench.check("--fix", "--pr", "7", "--repo", "acme/bench")["fixed"]) == 1
    assert (bench.status, bench.read()) == (0, entry.format(after))


def test_fix_leaves_history_alone_and_reports_what_is_left(bench):
    old = bench.entry(link=1)
    bench.write(old + bench.entry("nope nope", link=3))
    assert bench.found("--fix", "--pr", "7") == [("wrong-pr-link", 5), ("unknown-key", 7)]
    assert bench.read() == old + bench.entry("nope")


def test_fix_links_where_the_other_entries_do_and_not_to_a_fork(bench):
    bench.write(bench.entry(link=1) + bench.entry(link="XXX"))
    bench.commit()
    bench.git("remote", "add", "origin", "git@github.com:fork/bench.git")
    bench.run("check", "--fix", "--pr", "7")
    assert bench.read() == bench.entry(link=1) + bench.entry()


def test_fix_keeps_a_symbolic_link_and_the_mode(bench):
    bench.write(bench.entry(link=3), "real.yaml")
    (bench.root / "real.yaml").chmod(0o640)
    (bench.root / "log.yaml").symlink_to("real.yaml")
    assert bench.run("check", "--fix", "--pr", "7") == 0
    assert bench.read("real.yaml") == bench.entry()
    assert (bench.root / "real.yaml").stat().st_mode & 0o777 == 0o640


@pytest.fixture
def changed(bench):
    bench.write(bench.entry(link=1))
    bench.commit()
    bench.swap("v0.31.0", "v0.32.0")
    return bench


def test_add_drafts_keys_images_and_link(changed):
    assert changed.run("add", "--pr", "7") == 0
    text = "Update image from vllm/vllm-openai:v0.31.0 to vllm/vllm-openai:v0.32.0"
    assert changed.read() == changed.entry(link=1) + "\n" + changed.entry("owl-fp4-vllm", text)
    assert changed.run("add", "--pr", "7") == 2
    assert "already in a new entry" in changed.err


def test_a_draft_of_many_changes_passes_the_check(changed):
    changed.swap("precision: fp8", "precision: fp4")
    changed.write(changed.read("configs.yaml") + "kite:\n  image: a/b:1.0\n", "configs.yaml")
    assert changed.run("add", "-m", 'Say "why": 更快', "--json") == 0
    assert json.loads(changed.out)["entry"] == yaml.safe_load(changed.read())[-1] == {
        "config-keys": ["owl-fp8-sglang", "owl-fp4-vllm", "kite"],
        "description": [
            'Say "why": 更快',
            "Change precision from fp8 to fp4 for owl-fp8-sglang",
            "Update image from vllm/vllm-openai:v0.31.0 to vllm/vllm-openai:v0.32.0 for owl-fp4-vllm",
            "Add the config, with image a/b:1.0 for kite",
        ],
        "pr-link": PULL + "XXX",
    }  # fmt: skip
    report = changed.check("--base", "HEAD", "--pr", "7", "--fix")
    assert (report["problems"], report["warnings"], len(report["fixed"])) == ([], [], 1)


def test_add_with_keys_or_dry_run(changed):
    before = changed.read()
    assert changed.run("add", "--dry-run") == 0
    assert "owl-fp4-vllm" in changed.out
    assert changed.run("add", "--key", "wren-fp4-tr") == 2
    assert "Did you mean 'wren-fp4-trt'?" in changed.err
    assert changed.run("add", "--key", "wren-*") == 2
    assert changed.read() == before
    assert changed.run("add", "--key", "*-trt", "-m", "New script") == 0
    assert yaml.safe_load(changed.read())[-1]["config-keys"] == ["*-trt"]


def test_add_starts_a_changelog_and_keeps_credentials_out_of_it(bench):
    bench.commit()
    assert bench.run("add") == 2
    assert "no config differs" in bench.err
    bench.swap("v0.31.0", "v0.32.0")
    assert bench.run("add", "--pr", "7") == 2
    assert "--repo" in bench.err
    bench.git("remote", "add", "origin", "https://user:secret@github.com/acme/bench.git")
    assert bench.run("add", "--pr", "7") == 0
    assert yaml.safe_load(bench.read())[0]["pr-link"] == PULL + "7"


@pytest.mark.parametrize("text", ["[]\n", "---\n", "# none\n", "- a\n...\n", "  - a\n"])
def test_append_to_odd_files(text):
    data = edit.append(Document(text.encode(), "log"), edit.Draft(["k"], ["d"], "XXX"))
    assert yaml.safe_load(data)[-1] == {"config-keys": ["k"], "description": ["d"], "pr-link": "XXX"}


def test_append_refuses_a_flow_list(changed):
    changed.write("[{config-keys: [a], description: b, pr-link: c}]")
    assert changed.run("add") == 2
    assert changed.read().endswith("c}]")


PROSE = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), max_size=8)


@st.composite
def changelogs(draw):
    """A file with faults, and the same file written without them."""
    margin, indent = draw(st.sampled_from(["", "  "])), draw(st.sampled_from(["  ", "    "]))
    faulty, right = [], []

    def both(line):
        faulty.append(margin + line)
        right.append(margin + line)

    for _ in range(draw(st.integers(1, 3))):
        both(f"# {draw(PROSE)}")
        both("- config-keys:" + draw(st.sampled_from(["", " ", " # keys"])))
        keys = draw(st.lists(st.sampled_from("abc"), min_size=1, max_size=4))
        for index, key in enumerate(keys):
            line = f"{indent}- {draw(st.sampled_from(['{}', '{!r}'])).format(key)}"
            faulty.append(margin + line) if key in keys[:index] else both(line)
        both(f"  description: {json.dumps('x' + draw(PROSE), ensure_ascii=False)}")
        link = margin + "  pr-link: " + draw(st.sampled_from(["{}", "{!r}", "{}  # é"]))
        faulty.append(link.format(PULL + draw(st.sampled_from(["7", "70", "XXX"]))))
        right.append(link.format(PULL + "7"))
    newline = draw(st.sampled_from(["\n", "\r\n"]))
    ending = newline * draw(st.integers(0, 2))
    mark, encoding = draw(st.sampled_from([(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (b"\xff\xfe", "utf-16-le")]))
    return [mark + (newline.join(lines) + ending).encode(encoding) for lines in (faulty, right)]


@SEEDED
@given(changelogs())
def test_fix_leaves_every_other_byte_alone(files):
    faulty, right = files
    catalog = read_masters([Document(b"{a: {}, b: {}, c: {}}", "configs")])
    check = ChangelogCheck(Document(faulty, "log"), catalog, Base(), PullRequest(7))
    assert edit.apply_fixes(check, check.problems())[0] == right


LINES = st.lists(st.text(min_size=1, max_size=8).map(str.strip).filter(bool), min_size=1, max_size=2)


@SEEDED
@given(changelogs(), LINES, LINES)
def test_add_only_appends(files, keys, description):
    before = Document(files[0], "log")
    data = edit.append(before, edit.Draft(keys, description, PULL + "8"))
    assert data.startswith(files[0])
    added = {"config-keys": keys, "description": description, "pr-link": PULL + "8"}
    assert yaml.safe_load(data) == [*yaml.safe_load(files[0]), added]
    assert "\n" not in Document(data, "log").text.replace(before.newline, "")
