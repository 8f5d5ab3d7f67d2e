import json

import pytest


def test_a_right_entry_passes(bench):
    bench.write(bench.entry(text="Image: nvcr.io/nvidia/tensorrt-llm/release:2.1.0rc4"))
    assert bench.run("check", "--pr", "7") == 0
    assert bench.out == "Checked 1 entry: 0 errors, 0 warnings.\n"


def test_each_error_has_its_file_line_and_right_value(bench):
    bench.write(bench.entry("owl-fp8-sglang owl-fp8-sglang owl-fp4-vlm", "Use lmsysorg/sglang:v0.7.9-rocm800", 3))
    problems = bench.check("--pr", "7")["problems"]
    assert bench.status == 1
    assert [(p["code"], p["file"], p["line"], p["expected"]) for p in problems] == [
        ("duplicate-key", "log.yaml", 3, None),
        ("unknown-key", "log.yaml", 4, "owl-fp4-vllm"),
        ("image-mismatch", "log.yaml", 6, "lmsysorg/sglang:v0.7.10-rocm800"),
        ("wrong-pr-link", "log.yaml", 7, bench.link(7)),
    ]
    assert all(problem["expected"] in problem["message"] for problem in problems[1:])
    bench.run("check", "--pr", "7")
    assert "log.yaml:3: error: duplicate-key: 'owl-fp8-sglang' is already listed on line 2." in bench.out


@pytest.mark.parametrize(
    ("key", "known"),
    [("owl-*", True), ("*fp4*", True), ("*", True), ("owl", False), ("fp4*", False), ("owl-fp?-*", False),
     ("[ow]*", False), ("owl.fp8*", False), ("*a" * 40 + "*z", False)],
)  # fmt: skip
def test_a_star_is_the_only_wildcard_and_matches_whole_names(bench, key, known):
    bench.write(bench.entry(f'"{key}"'))
    assert bench.found() == ([] if known else [("unknown-key", 2)])


def test_a_key_that_a_wildcard_covers_is_only_a_warning(bench):
    bench.write(bench.entry("owl-* owl-fp4-vllm"))
    assert bench.found(kind="warnings") == [("overlapping-keys", 3)]
    assert bench.status == 0


def test_a_misspelt_key_is_not_also_a_wrong_image(bench):
    bench.write(bench.entry("wren-fp4-trt owl-fp4-vlm", "Image: vllm/vllm-openai:v0.31.0"))
    assert bench.found() == [("unknown-key", 3)]


@pytest.mark.parametrize("flags", [("configs.yaml", "more.yaml"), ("configs.yaml", "--config", "more.yaml")])
def test_any_number_of_config_files(bench, flags):
    bench.write("kite:\n  image: a/b:1.0\n", "more.yaml")
    bench.write(bench.entry("kite owl-fp4-vllm"))
    assert bench.found(config=("--config", *flags, "--config", "./configs.yaml")) == []
    bench.write("kite: {}\nowl-fp4-vllm: {}\n", "more.yaml")
    assert bench.found(config=("--config", *flags)) == [("duplicate-config", 2)]


@pytest.mark.parametrize(
    ("link", "code"),
    [
        ("https://github.com/acme/bench/pull/7/files#diff", None),
        ("https://github.com/former/name/pull/7", None),
        ("https://github.com/acme/bench/pull/70", "wrong-pr-link"),
        ("https://github.com/acme/bench/pull/XXX", "placeholder-pr-link"),
        ("https://github.com/acme/bench/pull/7XX", "placeholder-pr-link"),
        ("TBD", "placeholder-pr-link"),
        ("", "placeholder-pr-link"),
        ("https://github.com/acme/bench/issues/7", "malformed-pr-link"),
        ("https://github.com/acme/bench/pull/7a", "malformed-pr-link"),
        ("soon", "malformed-pr-link"),
    ],
)
def test_links(bench, link, code):
    bench.write(bench.entry(link=link))
    assert bench.found("--pr", "7") == ([(code, 5)] if code else [])


def test_a_link_to_another_repository(bench):
    bench.write(bench.entry(link="https://github.com/former/name/pull/7"))
    assert bench.found("--pr", "7", "--repo", "acme/bench", kind="warnings") == [("doubtful-pr-link", 5)]
    bench.write(bench.entry(link="https://github.com/vllm-project/vllm/pull/7"))
    assert bench.found("--pr", "7", "--repo", "acme/bench") == [("wrong-pr-link", 5)]
    assert bench.found("--pr", "7", "--repo", "vllm-project/vllm") == []


def test_what_was_not_checked_is_said(bench):
    bench.write(bench.entry(link=3) + bench.entry(link=4))
    assert bench.run("check") == 0
    assert "Give it with --pr" in bench.out
    assert "give --base" in bench.out


@pytest.mark.parametrize(
    ("text", "bad"),
    [
        ("See https://github.com/vllm-project/vllm/pull/12, and (https://github.com/a/b/pull/3#issuecomment-4).", 0),
        ("见https://github.com/sgl-project/sglang/pull/12。", 0),
        ("[fix](https://github.com/a/b/pull/3/files) <https://github.com/a/b/pull/4> github.com/a/b/pull/5", 0),
        ("vllm-project/vllm#12, a/b#readme, https://github.com/a/b/pulls?q=x and https://github.com/a/pull-bot", 0),
        ("https://github.com/a/b/blob/main/pull/x.py https://github.com/a/b/releases/tag/v1", 0),
        ("https://github.com/a/b/pull/1,https://github.com/a/b/pull/2", 0),
        ("https://github.com/vllm-project/vllm/pull/XXXX", 1),
        ("https://github.com/vllm-project/vllm/pull/ lands soon", 1),
        ("https://github.com/vllm-project/vllm/pull/#12", 1),
        ("https://github.com/vllm-project/vllm/pull/12ab", 1),
        ("https://github.com/vllm-project/vllm/pull12", 1),
        ("https://github.com/vllm-project/vllm/pulls/12 https://github.com/a/b/pr/3", 2),
        ("https://github.com/sglang/pull/12", 1),
        ("https:/github.com/a/b/pull/12", 1),
        ("htps://github.com/a/b/pull/12", 1),
        ("https://gihub.com/vllm-project/vllm/pull/12", 1),
        ("Needs sgl-project/sglang#TBD", 1),
    ],
)
def test_cited_pull_requests_are_well_formed(bench, text, bad):
    bench.write(bench.entry(text=text))
    assert bench.found() == [("malformed-upstream-link", 4)] * bad


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("  pr-link", "  prlink", 1, "no 'pr-link'"),
        ("\n    - wren-fp4-trt", " []", 1, "is empty"),
        ('"Tune the batch size"', "Image: a/b:1", 4, "needs quotes"),
        ('"Tune the batch size"', "", 4, "not text"),
        ("  pr-link", "  evals-only: maybe\n  pr-link", 5, "true or false"),
        ("  pr-link", "  eval-min-prefill-ep: 0\n  pr-link", 5, "above zero"),
        ("pr-link:", "pr-link:\n    -", 5, "one link"),
        ("- config-keys", "- just text\n- config-keys", 1, "is a mapping"),
    ],
)
def test_malformed_entries(bench, old, new, line, words):
    bench.write(bench.entry().replace(old, new))
    (problem,) = bench.check()["problems"]
    assert (problem["code"], problem["line"]) == ("malformed-entry", line)
    assert words in problem["message"]


def test_optional_fields_pass_and_a_new_one_warns(bench):
    fields = "  scenario-type: [chat]\n  all-evals: true\n  eval-min-prefill-ep: 4\n  eval-only: true\n"
    bench.write(bench.entry() + fields)
    (warning,) = bench.check()["warnings"]
    assert (bench.status, warning["line"]) == (0, 9)
    assert "Did you mean 'evals-only'?" in warning["message"]


def test_warn_lets_a_code_through(bench):
    bench.write(bench.entry(link="XXX"))
    assert bench.found("--warn", "placeholder-pr-link", kind="warnings") == [("placeholder-pr-link", 5)]
    assert bench.status == 0
    assert bench.run("check", "--warn", "placeholder-link") == 2
    assert "Did you mean 'placeholder-pr-link'?" in bench.err


def test_one_reminder_for_vllm_and_sglang(bench):
    bench.write(bench.entry("owl-fp4-vllm") + bench.entry("owl-*"))
    bench.run("check")
    (line,) = [line for line in bench.out.splitlines() if "recipe" in line]
    assert "vLLM's" in line
    assert "SGLang's" in line
    bench.write(bench.entry())
    assert bench.check()["reminder"] is None


@pytest.fixture
def runner(bench, monkeypatch):
    bench.write('{"pull_request": {"number": 7}}', "event.json")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(bench.root / "event.json"))
    return bench


def test_actions_gives_the_number_and_gets_annotations(runner):
    runner.write(runner.entry("owl-fp4-vllm", link=3))
    assert runner.run("check") == 1
    assert (
        "::error file=log.yaml,line=5,title=wrong-pr-link::the link is to pull request 3, but this is 7" in runner.out
    )
    assert runner.out.count("published recipe") == runner.out.count("::notice::") == 1
    assert runner.run("check", "--json") == 1
    assert json.loads(runner.out)["ok"] is False
    assert runner.err.startswith("::error ")
    assert runner.run("check", "--pr", "3") == 0


def test_a_key_cannot_smuggle_a_workflow_command(runner):
    runner.write(runner.entry(r'"x\n::add-mask::y"'))
    runner.run("check")
    assert [line.split()[0] for line in runner.out.splitlines() if line.lstrip().startswith("::")] == ["::error"]


def test_an_unreadable_file_is_annotated_too(runner):
    runner.write("- a\n- [b\n")
    assert runner.run("check") == 2
    assert runner.out.startswith("::error file=log.yaml,line=3::not valid YAML")
