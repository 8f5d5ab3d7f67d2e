"""Which stored events count, and what they add up to."""


def test_a_standing_rejection_blocks_an_approval(team):
    team.add_signer("third")
    team.approve(team.revise())
    diagnosis = team.diagnose(team.fail(), "product")
    team.reject(diagnosis, by="third")
    team.approve(diagnosis)
    team.dump()
    assert team.run(expect=1)["closed"] == []
    team.approve(diagnosis, by="third")
    assert team.run(expect=0)["closed"]


def test_an_approval_covers_only_the_diagnosis_that_was_signed(team):
    finding = team.reviewed("product")
    team.diagnose(finding, "environment")
    team.dump()
    team.run(expect=1)


def test_an_edited_diagnosis_is_an_error(team):
    finding = team.fail()
    diagnosis = team.diagnose(finding, "product")
    team.replace(f"findings/{finding}/{diagnosis}.json", "product", "anchor")
    assert "was edited" in team.approve(diagnosis, expect=2)
