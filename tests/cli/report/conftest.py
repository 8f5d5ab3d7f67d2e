import json

import pytest
from playwright.sync_api import sync_playwright

from testkit.tools import need_tool
from tests.support.engines import scripted

HOSTILE = "</script><img src=x onerror=alert(1)>|`*_\x1b[31m\uffff]]>&amp;@all"
SWAP = "first['ids'][3] = first['logprobs'][3][1][0]; first['logprobs'][3][1][1] = -0.01"


@pytest.fixture(scope="module")
def browser():
    chromium = need_tool("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture(scope="session")
def troubled_template(team_template, tmp_path_factory):
    team = team_template.at(team_template.copy(tmp_path_factory.mktemp("troubled") / "team").root)
    team.write("specs/prompts/tiny/prompts.jsonl", json.dumps({"text": HOSTILE}) + '\n{"text": "plain"}\n')
    team.replace("models/tiny.toml", '"owner@example.org"', json.dumps(HOSTILE))
    team.approve(team.propose())
    faulty = scripted(team, SWAP)  # it writes a source file, which would make an earlier pass stale
    team.dump()
    team.run(expect=0)
    team.set_target("tiny", "old", engine="file", path="out/ids.json")
    team.run(target="old", expect=0)
    team.set_target("tiny", "old", batch_size=2)
    team.set_target("tiny", "mine", **faulty)
    finding = team.run(target="mine", expect=1)["finding"]
    team.signed("diagnose", finding, "--cause", "product", "--summary", f"{HOSTILE}\n\n# heading\n::error::x")
    return team


@pytest.fixture
def troubled(troubled_template, tmp_path):
    """`dump` passes, `old` is stale, `mine` fails at position 3, and the user's texts all try to be markup."""
    return troubled_template.at(troubled_template.copy(tmp_path / "troubled").root)
