"""A team with cheap targets only."""

import pytest


@pytest.fixture
def bare(team):
    """`team` with no target but `dump`."""
    for backend in ("cpu", "cuda", "rocm"):
        team.remove_target("tiny", backend)
        team.remove_target("tiny", f"{backend}-bf16")
    team.commit()
    team.git("branch", "-f", "main", "HEAD")
    return team
