"""Many anchors in one proposal, and the review of it."""

import shlex
import shutil

import pytest

LOOSE = {"engine": "file", "dtype": "bfloat16", "limits": {"drift": 0.45}, "path": "out/ids.json"}


def flags(targets):
    return [word for target in targets for word in ("--target", target)]


def anchored(team, count, rows=("tiny",)):
    """Land this many targets in each row, all with an anchor, and return their names."""
    names = [f"t{number:02}" for number in range(count)]
    for name in names:
        team.set_target("tiny", name, **LOOSE)
    team.remove_target("tiny", "dump")
    for row in rows[1:]:
        team.write(f"models/{row}.toml", team.read("models/tiny.toml"))
        shutil.copytree(team.root / "goldens/tiny", team.root / "goldens" / row)
    team.approve(team.signed("golden", "propose", *rows, *flags(names), "--reason", "First anchors"))
    team.commit()
    team.git("branch", "-f", "main", "HEAD")
    return names


def run_all(team, expect):
    return team.parity("run", "--all", "--json", expect=expect).json["results"]


def test_20_anchors_moved_by_an_upgrade_take_3_commands_and_one_hand_off(bare):
    anchored(bare, 10, rows=("tiny", "twin"))
    bare.dump(wrong_at=3)
    findings = [result["finding"] for result in run_all(bare, expect=1)]
    [group] = bare.parity("status", "--json").json["groups"]
    assert len(group["findings"]) == 20

    revision = bare.signed(*shlex.split(group["command"])[1:])
    shown = bare.parity("review", revision).out
    assert "0 toward the oracle, 20 away from it" in shown and "guard blocks" not in shown
    assert len(shown.splitlines()) < 60 < len(bare.parity("review", revision, "--full").out.splitlines())
    assert [each["command"] for each in bare.parity("status", "--json").json["groups"]] == [
        f"parity review {revision[:12]}"
    ]
    bare.approve(revision, by="owner", expect=2)
    bare.approve(revision)
    assert [result["closed"] for result in run_all(bare, expect=0)] == [[finding] for finding in findings]

    bare.commit()
    assert bare.guard() == [] and not any("proposed" in path for path in bare.files("goldens"))


def test_a_diagnosis_and_a_proposal_can_be_signed_apart_and_reviewed_together(bare):
    names = anchored(bare, 2)
    bare.dump(wrong_at=3)
    first, second = (result["finding"] for result in run_all(bare, expect=1))
    diagnosis = bare.diagnose(first, "anchor", second)
    revision = bare.propose(*flags(names), "--finding", first, "--finding", second)
    bare.signed("review", diagnosis, revision, "--approve", by="reviewer")
    run_all(bare, expect=0)
    assert bare.guard() == []


def test_a_real_fault_among_moved_anchors_is_not_carried_along(bare):
    bare.set_target("tiny", "strict", **(LOOSE | {"limits": {"drift": 0.45, "gap": 1e-5}}))
    names = anchored(bare, 2)
    bare.approve(bare.propose("--target", "strict"))
    bare.land()
    bare.dump(wrong_at=3)
    run_all(bare, expect=1)
    named = bare.at(bare.copy(bare.root.with_name("named")).root)

    bare.approve(bare.propose("--rounding"))
    assert {result["target"]: result["verdict"] for result in run_all(bare, expect=1)} == {
        "strict": "fail",
        **dict.fromkeys(names, "pass"),
    }

    revision = named.propose(*flags(["strict", *names]))
    assert "fail the oracle's gate, for tiny strict" in named.parity("review", revision).out
    named.approve(revision)
    assert "golden-refresh" in named.guard() and named.status("tiny", "strict") == "failing"


def test_it_is_today_s_output_that_must_be_rounding(bare):
    anchored(bare, 2)
    bare.dump(wrong_at=3)
    run_all(bare, expect=1)
    bare.set_target("tiny", "t00", limits={"drift": 1e-5})
    done = bare.parity("golden", "propose", "--rounding", "--reason", "x", "--key", bare.keys["owner"], "--json")
    assert done.json["changes"] == ["anchor:tiny/t01/cpu"] and "left out tiny t00" in done.err


def test_a_rejection_covers_the_diagnosis_that_came_with_the_revision(bare):
    anchored(bare, 2)
    bare.dump(wrong_at=3)
    run_all(bare, expect=1)
    bare.reject(bare.propose("--rounding"))
    assert {step["stage"] for step in bare.parity("status", "--json").json["rows"][0]["next"]} == {"rejected"}
    assert "no open finding" in bare.propose("--rounding", expect=2)


@pytest.mark.parametrize("first_release", [False, True])
def test_separate_proposals_with_the_same_ids_can_all_be_approved(bare, first_release):
    bare.set_target("tiny", "twin", engine="file", path="out/ids.json")
    revisions = [bare.propose("--target", name) for name in ("dump", "twin")]
    if first_release:
        for path in bare.files("goldens/tiny/proposed"):
            (bare.root / path).replace((bare.root / path).with_name("anchor.json"))
    for revision in revisions:
        bare.approve(revision)
    assert len(bare.files("goldens/tiny/anchors")) == 2 and not bare.files("goldens/tiny/proposed")


def test_two_proposals_for_one_anchor_are_not_approved_together(bare):
    first = bare.propose("--target", "dump")
    bare.dump(wrong_at=3)
    second = bare.propose("--target", "dump")
    assert "Approve one" in bare.signed("review", first, second, "--approve", by="reviewer", expect=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name one row"),
        (["--target", "dump"], "which row"),
        (["tiny", "--rounding", "--target", "dump"], "chooses the targets"),
        (["nope", "--rounding"], "nope"),
        (["--target", "tiny/nope", "--target", "tiny/dump"], "nope"),
    ],
)
def test_a_proposal_that_names_no_targets_is_refused(bare, arguments, message):
    assert message in bare.signed("golden", "propose", *arguments, "--reason", "x", expect=2)
