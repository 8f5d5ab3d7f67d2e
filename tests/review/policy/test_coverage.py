"""The guard, `parity revise` and the closing of a finding agree on which changes are covered."""

import json

ORACLE = "goldens/tiny/oracle.json"


def set_drift(team, drift):
    team.set_target("tiny", "dump", limits={"drift": drift})


def test_a_revision_from_the_trunk_s_value_lets_a_run_close_its_finding(team):
    finding = team.reviewed("contract")
    team.land()
    set_drift(team, 0.5)
    team.commit()
    set_drift(team, 0.25)
    team.approve(team.revise("--finding", finding))
    team.dump()
    assert team.run(expect=0)["closed"] == [finding]
    assert team.guard() == []
    assert "nothing to revise" in team.revise(expect=2)


def test_an_approved_edit_that_the_guard_blocks_closes_no_finding(team):
    oracle = json.loads(team.read(ORACLE))
    oracle["prompts"][0]["output"][-1][0] ^= 1
    team.write(ORACLE, json.dumps(oracle))
    team.approve(team.revise())
    finding = team.reviewed("environment")
    team.dump()
    result = team.run(expect=1)
    assert (result["verdict"], result["closed"]) == ("pass", [])
    assert team.findings("tiny") == [finding] and team.guard() == ["golden-refresh"]
    assert team.revise()
