"""One cause takes one diagnosis and one approval, however many targets it breaks."""

import json
import shlex
import sys

import pytest

from testkit import faulty_engine

TARGETS = [f"t{number:02}" for number in range(30)]


def add_targets(team, names, **fields):
    for name in names:
        team.set_target("tiny", name, **({"engine": "file", "path": "out/ids.json"} | fields))


def run_all(team, *flags, expect):
    return team.parity("run", "tiny", "--json", *flags, expect=expect).json["results"]


def groups(team):
    return team.parity("status", "--json").json["groups"]


@pytest.fixture
def three(bare):
    """Three findings of one bug, not yet committed."""
    add_targets(bare, TARGETS[:2])
    bare.land()
    bare.dump(wrong_at=2)
    return bare, [result["finding"] for result in run_all(bare, expect=1)]


def diagnose_all(team, findings, cause="product", **options):
    return team.diagnose(findings[0], cause, *findings[1:], **options)


def test_one_bug_on_30_targets_takes_3_commands_and_one_hand_off(bare):
    add_targets(bare, TARGETS[1:])
    bare.dump(wrong_at=2)
    bare.land()
    findings = [result["finding"] for result in run_all(bare, expect=1)]
    [group] = groups(bare)
    assert len(set(findings)) == 30 and sorted(group["findings"]) == sorted(findings)
    assert bare.parity("status").out.count("parity diagnose") == 1

    diagnosis = bare.signed(*shlex.split(group["command"])[1:])
    assert len(bare.parity("review", diagnosis).out.splitlines()) < 30
    bare.approve(diagnosis)
    bare.dump()
    assert [result["closed"] for result in run_all(bare, expect=0)] == [[finding] for finding in findings]

    bare.commit()
    assert bare.guard() == [] and bare.status("tiny") == "passing"


def test_failures_that_differ_are_not_grouped(three):
    team, findings = three
    (ids := team.oracle_ids("tiny"))[1][4] ^= 1
    team.write("out/other.json", json.dumps(ids))
    team.write("out/short.json", "[[1]]")
    add_targets(team, ["other"], path="out/other.json")
    add_targets(team, ["short"], path="out/short.json")
    other = [team.run(target=name, expect=1)["finding"] for name in ("other", "short")]
    assert [sorted(group["findings"]) for group in groups(team)] == [sorted(findings)]
    assert "fail in 3 different ways" in team.parity("review", diagnose_all(team, findings + other)).out


def test_a_group_s_diagnosis_covers_only_its_findings_and_only_with_a_second_signer(three):
    team, findings = three
    diagnosis = diagnose_all(team, findings[:2])
    team.approve(diagnosis, by="owner", expect=2)
    team.commit()
    team.dump()
    assert not any(result["closed"] for result in run_all(team, expect=1))
    team.approve(findings[1])
    assert [bool(result["closed"]) for result in run_all(team, expect=1)] == [True, True, False]


def test_one_finding_of_a_group_can_be_diagnosed_anew(three):
    team, findings = three
    team.approve(diagnose_all(team, findings))
    team.diagnose(findings[0], "environment")
    team.dump()
    assert [bool(result["closed"]) for result in run_all(team, expect=1)] == [False, True, True]


def test_a_build_that_still_fails_disproves_the_diagnosis_for_that_target_alone(three):
    team, findings = three
    team.approve(diagnosis := diagnose_all(team, findings))
    team.write("engine.c", "an attempt")
    team.run(target="t00", expect=1)
    team.reject(diagnosis)
    team.approve(diagnosis)
    team.dump()
    assert [bool(result["closed"]) for result in run_all(team, expect=1)] == [True, False, True]


def test_a_diagnosis_cannot_land_ahead_of_one_of_its_findings(three):
    team, findings = three
    team.approve(diagnose_all(team, findings))
    (team.root / "findings" / findings[1]).rename(team.root / ".parity" / "later")
    assert team.guard() == ["missing-record"]


def test_findings_that_share_a_diagnosis_are_discarded_together(three):
    team, findings = three
    team.approve(diagnose_all(team, findings))
    assert "only go with the others" in team.parity("discard", findings[1], expect=2).err
    assert len(team.findings("tiny")) == 3
    team.parity("discard", *findings, expect=0)
    run_all(team, expect=1)
    assert {step["stage"] for step in team.parity("status", "--json").json["rows"][0]["next"]} == {"open"}


def test_several_reviews_are_signed_all_or_none(three):
    team, findings = three
    mine, theirs = team.diagnose(findings[0], "product"), team.diagnose(findings[1], "product", by="reviewer")
    before = team.files("findings")
    team.signed("review", mine, theirs, "--approve", by="reviewer", expect=2)
    assert team.files("findings") == before
    team.signed("review", mine, team.diagnose(findings[2], "product"), "--approve", by="reviewer")
    team.dump()
    assert [bool(result["closed"]) for result in run_all(team, expect=1)] == [True, False, True]


def test_a_summary_without_quotes_and_an_unknown_finding_are_told_apart(three):
    team, findings = three
    assert "in quotes" in team.diagnose(findings[0], "product", "wrong", expect=2)
    assert "unknown finding" in team.diagnose(findings[0], "product", "tiny-dump-000000", expect=2)


def test_alike_failures_commit_their_outputs_once_and_can_all_be_explained(bare, tiny_model, tmp_path):
    bare.write("specs/prompts/tiny/prompts.jsonl", "".join(f'{{"text": "Prompt {n}"}}\n' for n in range(4)))
    bare.replace("models/tiny.toml", "tokens = 8", "tokens = 32")
    bare.approve(bare.propose())
    for name, fault in (("a", "head-mapping"), ("b", "head-mapping"), ("c", "non-finite")):
        bare.set_target("tiny", name, engine="command", command=faulty_engine.command(tiny_model, fault))
    bare.remove_target("tiny", "dump")
    results = run_all(bare, expect=1)
    findings = [result["finding"] for result in results]
    whole, short = (sum(map(len, bare.files(f"findings/{name}").values())) for name in findings[:2])
    assert short < whole / 3
    assert bare.run("--allow-known", target="b", expect=0)["failure"] == "known"

    bare.commit()
    clone = bare.clone(tmp_path / "clone")
    assert "abridged" in clone.parity("explain", findings[1], "--offline", expect=2).err
    explained = clone.parity("explain", *findings, "--json", expect=0).json["groups"]
    assert [each["findings"] for each in explained] == [findings[:2], findings[2:]]
    assert explained[0]["causes"][0]["cause"] == "head-mapping"
    assert explained[0]["diagnose"].startswith(f"parity diagnose {findings[0]} {findings[1]} --cause product")


FLAKY = """import json, sys
answers, plan = json.load(open("out/ids.json")), json.load(open(".parity/plan"))
if plan == "crash":
    raise SystemExit("out of memory")
if plan is not None:
    answers[0][plan] ^= 1
prompts = json.load(open("goldens/tiny/oracle.json"))["prompts"]
known = [(prompt["prompt_ids"], ids) for prompt, ids in zip(prompts, answers)]
def rest(asked):
    return next(ids[len(asked) - len(start):] for start, ids in known if asked[: len(start)] == start)
for line in sys.stdin:
    print(json.dumps({"outputs": [{"ids": rest(each["ids"])} for each in json.loads(line)["prompts"]]}), flush=True)
"""


@pytest.fixture
def flaky(bare):
    """A function that runs an engine whose one build goes wrong at a given position, or not at all."""
    bare.write("flaky.py", FLAKY)
    bare.set_target("tiny", "flaky", engine="command", command=[sys.executable, "-IS", "flaky.py"], logprobs=False)
    bare.land()

    def run(plan, *flags, expect=1):
        bare.write(".parity/plan", json.dumps(plan))
        return bare.run(*flags, target="flaky", expect=expect)

    return run


def test_a_flaky_target_s_failures_join_one_finding_with_counts(bare, flaky, tmp_path):
    results = [flaky(plan) for plan in (2, None, 5, None, 3)]
    assert len({result["finding"] for result in results}) == 1
    assert "flaky: 3 of 5 tries failed" in bare.parity("status").out
    bare.commit()
    [step] = bare.clone(tmp_path / "clone").parity("status", "--json").json["rows"][0]["next"]
    assert (step["failures"], step["tries"], step["flaky"]) == (3, 5, True)


def test_flakiness_excuses_no_other_failure(bare, flaky):
    finding = flaky(2)["finding"]
    assert flaky(5)["finding"] == finding
    bare.land()
    assert flaky(5, "--allow-known")["failure"] == "changed"
    assert flaky("crash")["finding"] != finding


def test_an_approved_diagnosis_of_a_steady_failure_covers_no_other(bare, flaky):
    bare.approve(bare.diagnose(finding := flaky(2)["finding"], "environment"))
    assert flaky(5)["finding"] != finding
