import codecs

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from parity.changelog.document import Document
from parity.changelog.entries import read_entries
from parity.errors import BadInput

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
ODD = """\
# 性能变更 🚀
- config-keys: [wren-fp4-trt]
  description: "Ускорение\tand a separator\u2028inside"
  pr-link: https://github.com/acme/bench/pull/3
"""


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: codecs.BOM_UTF8 * 2 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: codecs.BOM_UTF32_BE + text.encode("utf-32-be"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.rstrip().encode(),
    ],
)
def test_however_it_is_saved_it_is_read_and_mended_in_place(bench, save):
    bench.write(save(ODD))
    assert bench.found("--pr", "7") == [("wrong-pr-link", 4)]
    assert bench.run("check", "--pr", "7", "--fix") == 0
    assert (bench.root / "log.yaml").read_bytes() == save(ODD.replace("pull/3", "pull/7"))


def test_a_string_for_a_list_is_read_as_one_item(bench):
    bench.write(f"- config-keys: owl-fp4-vllm\n  description: Use vllm/vllm-openai:v0.1.0\n  pr-link: {bench.link(7)}")
    assert bench.found() == [("image-mismatch", 2)]
    assert bench.found(kind="warnings") == [("odd-field", 1)]


def test_anchors_and_merges(bench):
    bench.write(
        "x: &base {image: a/b:1.0}\nkite:\n  <<: *base\nlark:\n  <<: [*base]\n  image: a/b:2.0\n", "configs.yaml"
    )
    first = f"- &first\n  config-keys: [kite]\n  description: ['Image: a/b:1.0']\n  pr-link: {bench.link(7)}\n"
    bench.write(first + "- *first\n")
    assert bench.found("--pr", "7") == []
    bench.write(first + "- <<: *first\n  config-keys: [lark]\n")
    assert bench.found("--pr", "7") == [("image-mismatch", 3)]


def test_a_repeated_mapping_key_is_an_error(bench):
    bench.write(bench.entry() + "  description: [again]\n")
    bench.swap("  precision: fp8\n", "  image: a/b:1\n")
    assert bench.found() == [("repeated-mapping-key", 6), ("repeated-mapping-key", 4)]
    assert bench.status == 1


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
MERGE_BOMB = "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(30))
CHAIN = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000))


@pytest.mark.parametrize("name", ["log.yaml", "configs.yaml"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (BOMB, "alias bomb"),
        (MERGE_BOMB, "alias bomb"),
        (CHAIN, "nested more than"),
        ("[" * 100_000, "nest"),
        ("- &loop [*loop]", "no finished anchor"),
        ("- config-keys:\n  - *fp4*", "wildcard"),
        ("- a:\n\t- b", "line 2: YAML forbids indenting with a tab"),
        ("- a\n- 'b\x07'", "line 2: YAML forbids the character U+0007"),
        ("- a: 1\n<<<<<<< HEAD\n- b\n=======\n", "line 2: a merge conflict"),
        ("- {tp: 8， ep: 1}", "fullwidth comma on line 1"),
        ("a:\n  b:\u00a0c\n  d: e", "no-break space on line 2"),
        ('- "\\ud83d\\ude80"', "Write the character itself"),
        ("```yaml\n- a\n```", "line 1: this is a Markdown code fence"),
        ("- a\n---\n- b", "second YAML document"),
        ("- {[a]: b}", "key must be text"),
        ("just words", "line 1: a c"),
        (b"- caf\xe9", "not valid UTF-8"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_what_cannot_be_read_is_named(bench, name, content, words):
    bench.write(bench.entry())
    bench.write(content, name)
    assert bench.run("check") == 2
    assert bench.err.startswith(f"parity: {name}, line ")
    assert words in bench.err


def test_missing_and_empty_files(bench):
    assert bench.run("check") == 2
    assert "cannot read log.yaml" in bench.err
    bench.write("# nothing yet\n")
    assert bench.check()["checked"] == 0
    bench.write("", "configs.yaml")
    assert bench.run("check") == 2
    assert "no configs in configs.yaml" in bench.err


def test_a_tag_constructs_nothing(bench):
    bench.write("- !!python/object/apply:os.mkdir [made]\n")
    assert bench.found() == [("malformed-entry", 1)]
    assert not (bench.root / "made").exists()


TEXTS = st.text(max_size=12).filter(lambda text: text != "<<")
VALUES = st.recursive(TEXTS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3))


@SEEDED
@given(VALUES, st.sampled_from([None, True, False]), st.booleans())
def test_what_pyyaml_writes_is_read_back(value, flow, unicode):
    text = yaml.safe_dump([value, value], default_flow_style=flow, allow_unicode=unicode)
    assert Document(text.encode(), "x").root.plain() == yaml.safe_load(text)


PIECES = ["- ", "config-keys:", "pr-link: ", "description:", "\n", "  ", "[", "]", "{", "}", "&a ", "*a", "<<: ", "'",
          "|", "? ", ",", "\t", "\r", "#", "---", "!", "%", '"\\ud800"']  # fmt: skip


@SEEDED
@given(st.lists(st.sampled_from(PIECES).map(str.encode) | st.binary(max_size=2), max_size=20).map(b"".join))
def test_any_bytes_are_read_or_refused_by_name(data):
    try:
        lines = [entry.line for entry in read_entries(Document(data, "log.yaml"))]
    except BadInput as error:
        assert str(error).startswith("log.yaml")
    else:
        assert lines == sorted(lines)
