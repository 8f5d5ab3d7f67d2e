"""Seeded property tests: each parser reads back what was written, and names anything else as bad input."""

import io
import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from parity.engines.file import parse_dump
from parity.errors import BadInput
from parity.store.host.console import printable
from parity.store.host.files import MAX_FILE_BYTES, read_bytes
from parity.store.ledger.receipts import parse_stored
from parity.store.records.codec import digest, parse_json, parse_toml, readable
from parity.store.records.row import Prompt
from parity.store.workspace.goldens import read_golden
from parity.store.workspace.rows import read_row
from parity.store.workspace.signers import parse_signers
from parity.store.workspace.suites import MAX_PROMPTS, parse_prompts, render_prompts
from parity.store.workspace.tree import DiskTree

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=120, suppress_health_check=list(HealthCheck)
)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
lines = st.text(st.characters(codec="utf-8", exclude_characters="\n\r\0\ufeff"), min_size=1).filter(str.strip)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
id_table = st.lists(st.lists(st.integers(0, 2**31 - 1), min_size=1, max_size=5), min_size=1, max_size=4)


def damaged(data, draw):
    """A real file with one stretch replaced, which reaches further into a parser than noise does."""
    start = draw(st.integers(0, len(data)))
    patch = draw(st.binary(max_size=6) | values.map(lambda value: json.dumps(value).encode()))
    return data[:start] + patch + data[start + draw(st.integers(0, 12)) :]


@seeded
@given(st.lists(lines, min_size=1, max_size=4), encodings, st.sampled_from(["\n", "\r\n", "\r", "\n \n"]))
def test_a_text_file_gives_its_lines_whole(prompts, encoding, separator):
    data = separator.join(["first", *prompts]).encode(encoding)
    assert [prompt.text for prompt in parse_prompts(data, "prompts.txt")] == ["first", *prompts]


@seeded
@given(st.lists(st.text(min_size=1), min_size=1, max_size=4))
def test_prompts_are_read_back_as_written(texts):
    prompts = [Prompt(text=text) for text in texts]
    assert parse_prompts(render_prompts(prompts), "prompts.jsonl") == prompts


@seeded
@given(values)
def test_layout_never_changes_a_digest(value):
    assert digest(parse_json(readable(value).replace(b"\n", b"\r\n"), "file")) == digest(value)


@seeded
@given(id_table, st.sampled_from(["<i4", ">i4", "<i8"]))
def test_every_form_of_a_dump_gives_the_same_ids(ids, dtype):
    padded = np.array([row + [-1] * (5 - len(row)) for row in ids])
    np.save(file := io.BytesIO(), padded.astype(dtype))
    forms = {"a.json": json.dumps(ids).encode(), "a.npy": file.getvalue(), "a.i32": padded.astype("<i4").tobytes()}
    assert all(parse_dump(data, name, len(ids)) == ids for name, data in forms.items())


@seeded
@given(st.text(st.characters()))
def test_printed_text_holds_no_control_character_or_runner_command(text):
    shown = printable(f"{text}\n{text}::error::")
    assert "\x1b" not in shown and "\r" not in shown and shown.encode()
    assert not any(line.lstrip().startswith("::") for line in shown.split("\n"))


@pytest.fixture(scope="module")
def samples(team_template, tmp_path_factory):
    team = team_template.at(team_template.copy(tmp_path_factory.mktemp("samples") / "team").root)
    team.write("receipt.json", team.read(f".parity/receipts/{team.run()['receipt']}.json"))
    np.save(team.root / "ids.npy", np.array(team.oracle_ids("tiny")))
    return team, team.files(".")


READERS = {
    "models/tiny.toml": lambda tree, path: read_row(tree, "tiny"),
    "goldens/tiny/oracle.json": read_golden,
    "specs/prompts/tiny/prompts.jsonl": lambda tree, path: parse_prompts(tree.read(path), path),
    "specs/signers": lambda tree, path: parse_signers(tree.read(path).decode(errors="replace")),
    "out/ids.json": lambda tree, path: parse_dump(tree.read(path), path, 3),
    "ids.npy": lambda tree, path: parse_dump(tree.read(path), path, 3),
    "receipt.json": lambda tree, path: parse_stored(tree.read(path), path),
}


@pytest.mark.parametrize("path", READERS)
@seeded
@given(data=st.data())
def test_a_damaged_file_is_read_or_named(samples, path, data):
    team, files = samples
    team.write(path, damaged(files[path], data.draw))
    try:
        READERS[path](DiskTree(team.root), path)
    except BadInput as error:
        assert path in str(error) or "cannot name" in str(error)


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda: parse_json(b"[" * 10**6, "file"), "nested too deeply"),
        (lambda: parse_json(b"[" * 300 + b"]" * 300, "file"), "nested too deeply"),
        (lambda: parse_json(b"1" * 10**6, "file"), "not valid JSON"),
        (lambda: parse_toml(b"a = " + b"[" * 10**5, "file"), "nested too deeply"),
        (lambda: parse_toml(b"a" + b".a" * 10**5 + b" = 1", "file"), "nested too deeply"),
        (lambda: parse_toml(b"#" * (8 << 20), "file"), "larger than the limit"),
        (lambda: parse_prompts(b"a\n" * (MAX_PROMPTS + 1), "file"), "the limit is"),
        (lambda: parse_prompts(b"\x7fELF\x02\x01\x00\x00", "file"), "holds NUL bytes"),
        (lambda: parse_prompts(b'{"text": "\\ud800"}', "file"), "half of a surrogate pair"),
        (lambda: parse_prompts(b'{"text": "a", "text": "b"}', "file"), "twice"),
    ],
)
def test_what_lies_beyond_a_limit_is_refused(read, cause):
    with pytest.raises(BadInput, match=cause):
        read()


def test_a_huge_or_endless_file_is_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    (tmp_path / "endless").symlink_to("/dev/zero")
    for name in ("huge", "endless"):
        with pytest.raises(BadInput, match="larger than the limit"):
            read_bytes(tmp_path / name)


def test_utf_16_without_a_byte_order_mark_gives_the_clean_file_s_prompts():
    assert parse_prompts("a\nb".encode("utf-16-le"), "file") == parse_prompts(b"a\nb", "file")


@pytest.mark.parametrize("name", ["prompts.txt", "prompts.json"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_gives_the_clean_file_s_prompts(name, indent):
    data = json.dumps(["One, two", {"text": "Three"}], indent=indent).encode()
    assert parse_prompts(data, name) == parse_prompts(b"One, two\nThree", "prompts.txt")


@pytest.mark.parametrize("data", [b'id,prompt\n1,"One, two"', b"prompt\nOne", b'"a";"b"\r\n1;2', b",text\n0,One"])
def test_csv_is_not_taken_for_a_prompt_on_each_line(data):
    with pytest.raises(BadInput, match="looks like CSV"):
        parse_prompts(data, "prompts.txt")


@pytest.mark.parametrize("text", ["One, two\nThree, four", "a,b,c\nThe sky is", "[1, 2]", '["a"]\n["b"]', "text"])
def test_prompts_that_only_resemble_another_format_stay_as_they_are(text):
    assert [prompt.text for prompt in parse_prompts(text.encode(), "prompts.txt")] == text.split("\n")
