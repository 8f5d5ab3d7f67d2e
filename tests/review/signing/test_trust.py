"""Whose signatures count."""

import dataclasses

import pytest

from parity.review.log.working_log import WorkingEventLog
from parity.review.trust import Trust
from parity.store.workspace.root import Workspace


def test_only_a_listed_key_signs(team):
    finding = team.fail()
    assert "not in specs/signers" in team.diagnose(finding, "product", by="third", expect=2)
    team.add_signer("third")
    assert "without review" in team.diagnose(finding, "product", by="third", expect=2)
    assert (
        "no key to sign with" in team.parity("diagnose", finding, "--cause", "product", "--summary", "x", expect=2).err
    )


def test_one_person_with_two_keys_is_not_two_signers(team):
    team.add_signer("owner", key="spare")
    team.approve(team.revise())
    team.land()
    assert "second signer" in team.approve(team.diagnose(team.fail(), "product"), by="spare", expect=2)


@pytest.mark.parametrize(
    ("name", "key", "cause"),
    [
        ("*@example.org", "third.pub", "wildcard"),
        ("alias", "owner.pub", "already lists"),
        ("third", "third", "private key"),
    ],
)
def test_a_signer_is_one_person_with_a_key_of_their_own(team, name, key, cause):
    assert cause in team.parity("signer", "add", name, team.keys["owner"].parent / key, expect=2).err


def test_widening_a_trust_leaves_the_first_one_as_it_was(team):
    name = team.diagnose(team.fail(), "product")
    log = WorkingEventLog(Workspace(team.root))
    nobody = Trust(frozenset())
    wider = nobody.including(log.signers, self_review=True)
    assert wider.why_untrusted(log.events[name]) is None and wider.self_review
    assert "not current" in nobody.why_untrusted(log.events[name]) and not nobody.self_review
    with pytest.raises(dataclasses.FrozenInstanceError):
        nobody.self_review = True
