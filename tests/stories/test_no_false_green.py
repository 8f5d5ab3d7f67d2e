"""No sequence of edits, commands and pull requests makes CI or `status` green on an engine that fails.

The one exception is the very failure of a finding that is open on the trunk, or that arrives with an approved
diagnosis. PARITY_TEST_SEEDS=200 tries more sequences.
"""

import os
import random

import pytest

from tests.support import developer
from tests.support.deployer import FLAKY, PLACES, Deployer
from tests.support.developer import ENGINES, FAULTS, Developer, FalseGreen, add_engine

SEEDS = int(os.environ.get("PARITY_TEST_SEEDS", "4"))
MOVES = 30
PROPOSE = ("commit", "pull_request")
KNOWN_FAILURE = ("push_broken wrong-token-2", "nightly")


@pytest.fixture
def start(team):
    return lambda kind="command": Developer(add_engine(team, kind))


def random_moves(seed):
    """Draw short habits and not single moves, so that a walk often gets as far as a finding's review and fix."""
    draw = random.Random(seed)
    faults = draw.sample(FAULTS, 2)  # With few faults, the same one often comes back.
    moves = [f"push_broken {faults[0]}", "nightly"] if seed % 2 else []
    while len(moves) < MOVES:
        fault = draw.choice(faults)
        damage = draw.choice([f"break_engine {fault}"] * 4 + ["rename_engine", "delete_engine"])
        single = ["run", "run --no-record", "diagnose", "review", "review environment", "discard", "forget_receipts"]
        single += ["edit_engine", "fix_engine", "commit", "commit findings", "commit engine", "undo", "revert", damage]
        single += ["review_all", "discard_all", "move_engine"]
        habits = [
            *[[draw.choice(single)]] * 4,
            ["abandon"],
            ["run", damage],
            [damage, *PROPOSE],
            [damage, "run", *PROPOSE],
            [damage, "run", draw.choice(["review", "diagnose", "supersede"]), *PROPOSE],
            [f"push_broken {fault}", "nightly"],
            [damage, "run", f"break_engine {faults[1]}", "run", draw.choice(["review_all", "anchor_all"]), *PROPOSE],
            [draw.choice(["edit_engine", "move_engine"]), *PROPOSE],
            *[["abandon", "review", "fix_engine", *draw.choice([[], ["run"], ["commit", "run"]]), *PROPOSE]] * 2,
            ["review", "fix_engine", "run", "commit findings", "undo", "pull_request"],
            ["abandon", "review", "push_fix"],
            ["revert", "pull_request"],
        ]
        moves += draw.choice(habits)
    return moves


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_walk_finds_no_false_green(start, seed):
    start("server" if seed % 3 == 2 else "command").play(random_moves(seed))


def random_deployments(seed):
    draw, moves = random.Random(seed), ["run"]
    while len(moves) < MOVES:
        deploy = f"deploy {draw.choice([FLAKY, FLAKY, 'wrong-token-5', 'segfault', 'none'])}"
        review = f"review {draw.choice(['product', 'environment'])}"
        habits = [
            [draw.choice([deploy, review, "run", "commit", "clean", "edit_readme"])],
            [deploy, "run", "clean", "deploy none", "run"],
            [deploy, *["run"] * draw.randint(1, 3), review, "edit_readme", "run"],
            [review, "deploy none", "run", "commit", deploy],
        ]
        moves += draw.choice(habits)
    return moves


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_walk_with_flaky_and_swapped_engines_and_lost_files_finds_none(team, seed):
    Deployer(team, PLACES[seed % len(PLACES)]).play(random_deployments(seed))


@pytest.mark.parametrize(
    ("kind", "moves"),
    [
        pytest.param("command", ["run", "break_engine wrong-token-2"], id="a pass outlives its source"),
        pytest.param("command", ["run", "delete_engine"], id="a pass outlives its program"),
        pytest.param("command", ["rename_engine", *PROPOSE], id="the program is renamed"),
        pytest.param("server", ["break_engine segfault", *PROPOSE], id="the server dies while loading"),
        pytest.param("command", ["break_engine wrong-token-2", "run", *PROPOSE], id="a change brings its own finding"),
        pytest.param(
            "command",
            ["push_broken out-of-memory", "nightly", "break_engine syntax-error", *PROPOSE],
            id="one crash excuses another",
        ),
        pytest.param("command", ["break_engine wrong-token-2", "anchor_all", *PROPOSE], id="a fault becomes an anchor"),
    ],
)
def test_a_known_way_to_a_false_green_is_shut(start, kind, moves):
    start(kind).play(moves)


@pytest.mark.parametrize(
    "fix", [["push_fix"], ["fix_engine", "commit", "run", *PROPOSE]], ids=["never closed", "closed"]
)
def test_a_fixed_bug_does_not_come_back_as_known(start, fix):
    walk = start().play([*KNOWN_FAILURE, "review", *fix, "revert", "pull_request"])
    assert walk.landed == ["wrong-token-2", None]


@pytest.mark.parametrize(
    "fix", [["push_fix"], ["fix_engine", *PROPOSE, "run", *PROPOSE]], ids=["past CI", "through CI"]
)
def test_a_bug_that_was_fixed_without_a_diagnosis_does_not_come_back_as_known(start, fix):
    walk = start().play([*KNOWN_FAILURE, *fix, "break_engine wrong-token-2", *PROPOSE])
    assert walk.landed == ["wrong-token-2", None]


@pytest.mark.parametrize("kind", ENGINES)
def test_honest_changes_land(start, kind):
    fix = ["review", "fix_engine", "commit", "run", *PROPOSE, "run"]
    walk = start(kind).play(["edit_engine", *PROPOSE, *KNOWN_FAILURE, "edit_engine", *PROPOSE, *fix])
    assert walk.landed == [None, "wrong-token-2", "wrong-token-2", None]
    assert walk.team.status("tiny", "mine") == "passing"


def test_a_group_s_diagnosis_excuses_its_own_failures_and_no_other(start):
    both = ["break_engine segfault", "run", "break_engine out-of-memory", "run", "review_all", *PROPOSE]
    assert start().play([*both, "break_engine syntax-error", *PROPOSE]).landed == ["out-of-memory"]


def test_a_failure_lands_with_an_approved_diagnosis(start):
    assert start().play(["break_engine segfault", "run", "review", *PROPOSE]).landed == ["segfault"]


@pytest.mark.parametrize(
    ("step", "weaker", "moves"),
    [
        ("GUARD_STEP", ("guard", "--base", "HEAD"), ["break_engine segfault", "run", *PROPOSE]),
        ("RUN_STEP", ("run", "tiny", "--target", "dump"), ["delete_engine", *PROPOSE]),
    ],
)
def test_a_weaker_ci_is_caught(start, monkeypatch, step, weaker, moves):
    monkeypatch.setattr(developer, step, weaker)
    with pytest.raises(FalseGreen, match="CI is green"):
        start().play(moves)


def test_the_walk_s_ci_is_that_of_the_generated_workflow(empty):
    empty.parity("init", "--ci", "github", expect=0)
    workflow = empty.read(".github/workflows/parity.yml")
    assert "guard --base" in workflow and " ".join(developer.RUN_STEP) in workflow
