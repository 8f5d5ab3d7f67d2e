import pytest

BASE = ("--base", "main", "--pr", "7")


@pytest.fixture
def branch(bench):
    """A branch off a history whose entries would fail today."""
    bench.write(
        bench.entry("retired", "First", 1) + "\n" + bench.entry("owl-fp4-vllm", "Image: vllm/vllm-openai:v0.1.0", 2)
    )
    bench.commit()
    bench.git("switch", "-c", "work")
    return bench


def test_only_new_entries_are_checked(branch):
    assert branch.found(*BASE) == []
    branch.write(branch.read() + branch.entry("retired"))
    assert branch.found(*BASE) == [("unknown-key", 13)]
    branch.commit()
    assert branch.found(*BASE) == [("unknown-key", 13)]


def test_a_copy_of_an_old_entry_is_new(branch):
    branch.write(branch.read() + branch.entry("retired", "First", 1))
    assert branch.found(*BASE) == [("unknown-key", 13), ("wrong-pr-link", 16)]
    assert branch.found("--base", "main", kind="warnings") == [("doubtful-pr-link", 16)]


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("pull/1", "pull/11", []),
        ('\n    - "First"', " First  # reworded? no", []),
        ("\n", "\r\n", []),
        ("pull/1", "pull/XXX", [("placeholder-pr-link", 5)]),
        ("First", "Third", [("changed-entry", 4)]),
        (
            'First"\n  pr-link: https://github.com/acme',
            'Third"\n  pr-link: https://github.com/new',
            [("changed-entry", 4)],
        ),
        ("- retired", "- retired\n    - wren-fp4-trt", [("changed-entry", 3)]),
        ("pull/1", "pull/1\n  evals-only: true", [("changed-entry", 1)]),
        ('- "First"', '- "Hidden"\n  description: First', [("repeated-mapping-key", 5)]),
    ],
)
def test_an_old_entry_may_change_only_its_link(branch, old, new, found):
    branch.swap(old, new, "log.yaml")
    assert branch.found(*BASE) == found


def test_an_old_entry_may_not_go_or_be_overwritten(branch):
    branch.write(branch.entry("retired", "First", 1) + branch.entry())
    (problem,) = branch.check(*BASE)["problems"]
    assert problem["code"] == "removed-entry"
    assert "pull/2), on line 7 of the base" in problem["message"]


def test_order_only_warns(branch):
    first, second = branch.read().split("\n\n")
    branch.write(f"{branch.entry()}{second}{first}\n")
    assert branch.found(*BASE, kind="warnings") == [("out-of-order", 1), ("out-of-order", 11)]
    assert branch.status == 0


def test_a_changed_image_needs_a_new_entry(branch):
    branch.swap("nvcr.io#", "nvcr.io/")
    branch.swap("v0.31.0", "v0.32.0")
    report = branch.check(*BASE)
    (problem,) = report["problems"]
    assert (problem["code"], problem["file"], problem["line"]) == ("unlogged-image-change", "configs.yaml", 6)
    assert "vLLM's" in report["reminder"]
    branch.write(branch.read() + branch.entry('"*-vllm"'))
    assert branch.found(*BASE) == []


def test_a_former_name_passes_and_a_foreign_one_fails(branch):
    old = branch.read()
    branch.write(old + branch.entry())
    assert branch.found(*BASE, "--repo", "acme/renamed") == []
    branch.write(old + branch.entry(link="https://github.com/else/where/pull/7"))
    assert branch.found(*BASE, "--repo", "acme/renamed") == [("wrong-pr-link", 16)]


def test_what_landed_on_the_base_since_is_not_held_against_the_branch(branch):
    branch.git("switch", "main")
    branch.write(branch.read() + branch.entry("owl-fp4-vllm", link=5))
    branch.swap("v0.31.0", "v0.32.0")
    branch.commit()
    branch.git("switch", "work")
    assert branch.found(*BASE) == []
    branch.git("merge", "--no-ff", "--no-commit", "main")
    assert branch.found(*BASE) == []


def test_moved_files_keep_their_history(branch):
    branch.git("mv", "configs.yaml", "moved.yaml")
    branch.swap("v0.31.0", "v0.32.0", "moved.yaml")
    assert branch.found(*BASE, config=("--config", "moved.yaml")) == [("unlogged-image-change", 6)]


@pytest.mark.parametrize(
    ("old", "new"), [('"Second"', '"Second'), ("- config-keys:\n    - wren-fp4-trt\n", ""), ("  pr-link: L2\n", "")]
)
def test_a_broken_base_can_be_mended(bench, old, new):
    whole = bench.entry("retired", "First", 1) + bench.entry(text="Second", link=2)
    bench.write(whole.replace(old.replace("L2", bench.link(2)), new))
    assert bench.read() != whole
    bench.commit()
    bench.write(whole + bench.entry("nope"))
    assert bench.found(*BASE) == [("unknown-key", 12)]


def test_a_malformed_old_entry_shields_no_new_one(bench):
    bench.write(bench.entry(link=1) + "  evals-only: perhaps\n")
    bench.commit()
    bench.write(bench.read() + bench.entry(text="Other", link=1))
    assert bench.found(*BASE) == [("wrong-pr-link", 11)]


def test_unreadable_configs_in_the_base_are_said(bench):
    configs = bench.read("configs.yaml")
    bench.write("a: [", "configs.yaml")
    bench.commit()
    bench.write(configs, "configs.yaml")
    bench.write(bench.entry())
    assert "were not compared with the base" in bench.check(*BASE)["notes"][0]
    assert bench.run("add") == 2
    assert bench.read() == bench.entry()


def test_a_base_that_is_not_there(bench):
    bench.write(bench.entry())
    assert bench.run("check", *BASE) == 2
    assert "not in a git repository" in bench.err
    bench.commit()
    for ref in ("nowhere", "", "--all"):
        assert bench.run("check", f"--base={ref}") == 2
        assert "git knows no commit" in bench.err
