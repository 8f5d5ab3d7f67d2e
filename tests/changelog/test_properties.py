"""What must hold for any image, link, wildcard or history."""

import json
import re
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from parity.changelog import edit
from parity.changelog.check import ChangelogCheck
from parity.changelog.configs import Base, read_masters
from parity.changelog.document import Document
from parity.changelog.edit import draft_entry
from parity.changelog.entries import read_entries
from parity.changelog.images import Image, compare
from parity.changelog.links import Link, PullRequest, parse_link, repository_url
from parity.errors import BadInput

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)
HOME = "https://github.com/acme/bench"
PULL = PullRequest(99, HOME)

REPOSITORIES = st.sampled_from(["lmsysorg/sglang", "nvcr.io/nvidia/trt/release", "host.example:5000/acme/engine"])
DIGESTS = st.binary(min_size=32, max_size=32).map(bytes.hex)
TAGS = st.builds(
    str.format,
    st.sampled_from(["v0.{}.0", "1.{}.0rc2", "v0.5.{}-rocm720", "nightly_2027{:04}", "Owl-M3-2027{:04}", "owl{}-dev"]),
    st.integers(0, 30),
)
IMAGES = st.builds("{}:{}".format, REPOSITORIES, TAGS)


def catalog(images):
    return read_masters([Document(json.dumps({name: {"image": images[name]} for name in images}).encode(), "configs")])


def entry(number, text="Tune", key="a"):
    return f"- config-keys: [{key}]\n  description: [{json.dumps(text)}]\n  pr-link: {HOME}/pull/{number}\n"


def codes(data, configs, base=None):
    return [problem.code for problem in ChangelogCheck(Document(data, "log"), configs, base, PULL).problems()]


@SEEDED
@given(REPOSITORIES, TAGS, DIGESTS, st.sampled_from(["", "docker://"]), st.sampled_from("/#"))
def test_an_image_is_the_same_in_every_spelling(repository, tag, digest, scheme, separator):
    image = Image.parse(f"{scheme}{repository.replace('/', separator, 1)}:{tag}@sha256:{digest}")
    assert image == Image(repository, tag, digest)
    for said in (image, Image(repository, tag), Image(tag=tag), Image(digest=digest[:12])):
        assert not compare(said, image)


@SEEDED
@given(IMAGES, IMAGES, IMAGES, st.sampled_from(["Image: {1}", "Bump from {0} to {1}.", "Use `{1}` (was {0})"]))
def test_a_stated_image_fails_exactly_when_it_is_not_configured(old, said, configured, phrase):
    found = codes(entry(99, phrase.format(old, said)).encode(), catalog({"a": configured}))
    assert found == ([] if said == configured else ["image-mismatch"])


@SEEDED
@given(st.text("ab*?[].-", min_size=1, max_size=5), st.lists(st.text("ab?[.", min_size=1, max_size=3), min_size=1))
def test_a_wildcard_selects_what_its_regular_expression_does(key, names):
    pattern = ".*".join(map(re.escape, key.split("*")))
    selected = catalog(dict.fromkeys(names, "")).select(key)
    assert {config.name for config in selected} == {name for name in names if re.fullmatch(pattern, name)}


@SEEDED
@given(
    st.sampled_from(["{}", "https://github.com/{}.git", "git@github.com:{}.git", "https://me:secret@github.com/{}/"]),
    st.builds("{}/{}".format, *[st.text("aB3_-", min_size=1, max_size=5)] * 2),
    st.integers(1, 10**9 - 1),
    st.sampled_from(["", "/", "/files", "#issuecomment-4", ".diff"]),
)
def test_a_link_is_read_back(remote, name, number, tail):
    link = f"{repository_url(remote.format(name))}/pull/{number}{tail}"
    assert parse_link(link) == Link(f"https://github.com/{name}", number)


PIECES = ["https://", "github.com", "/", "pull", "acme", "@", ":", "#", "7", "0", "XXX", " ", "<", "{", "٧"]


@SEEDED
@given(st.lists(st.sampled_from(PIECES) | st.characters(max_codepoint=0xFFFF, codec="utf-8"), max_size=12).map("".join))
def test_any_text_as_a_link_is_mended_or_left(text):
    document = Document(entry(0, f"See {text}").replace(f"{HOME}/pull/0", json.dumps(text)).encode(), "log")
    check = ChangelogCheck(document, catalog({"a": ""}), None, PULL)
    with suppress(BadInput):
        assert "@" not in repository_url(text)
    (fixed,) = read_entries(Document(edit.apply_fixes(check, check.problems())[0], "log"))
    assert fixed.url == f"{HOME}/pull/99"


@SEEDED
@given(st.lists(st.sampled_from(["keep", "relink", "reword", "remove"]), max_size=6), st.integers(0, 2))
def test_each_change_to_history_gives_its_own_problem(actions, added):
    old = [entry(number, f"Step {number}", "retired") for number in range(1, len(actions) + 1)]
    edits = {"keep": ("", ""), "relink": ("pull/", "pull/10"), "reword": ("Step", "Stage")}
    now = [text.replace(*edits[action]) for text, action in zip(old, actions, strict=True) if action != "remove"]
    base = Base(read_entries(Document("".join(old).encode(), "base")))
    found = codes(("".join(now) + entry(99) * added).encode(), catalog({"a": ""}), base)
    assert found.count("changed-entry") == actions.count("reword")
    assert found.count("removed-entry") == actions.count("remove")
    assert set(found) <= {"changed-entry", "removed-entry"}


CATALOGS = st.dictionaries(st.sampled_from(["a", "owl-fp8", "owl-router", "v1.5-from"]), IMAGES, min_size=1)


@SEEDED
@given(CATALOGS.flatmap(lambda was: st.tuples(st.just(was), CATALOGS.filter(lambda now: now.items() - was.items()))))
def test_a_drafted_entry_passes_and_goes_stale_with_its_image(change):
    was, now = change
    base, document = Base(catalog=catalog(was)), Document(b"", "log")
    data = edit.append(document, draft_entry(ChangelogCheck(document, catalog(now), base, PULL), [], []))
    assert codes(data, catalog(now), base) == []
    moved = {name: image if was.get(name) == image else "acme/other:v9.0" for name, image in now.items()}
    assert set(codes(data, catalog(moved), base)) == {"image-mismatch"}
