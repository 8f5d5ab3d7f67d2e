import sys

import pytest

from tests.support.engines import identity, problems, run

PLUGIN = """
from parity.engines.base import Engine
from parity.store.records.receipt import Identity
from parity.store.records.trace import Output
from testkit.faulty_engine import Model


class Mine(Engine):
    def start(self):
        self.model = Model(**self.job.target.options)

    def decode(self, requests):
        prompts = [{"ids": each.ids, "max_new_tokens": each.max_new_tokens} for each in requests]
        outputs = self.model.generate(prompts, self.job.top_k, self.job.eos_ids)
        return [Output.of(each["ids"], each["logprobs"], self.job.top_k) for each in outputs]

    def identity(self):
        return Identity("numpy", runtime={"plugin": "1.0"})


class Raising(Mine):
    def decode(self, requests):
        raise RuntimeError("kernel launch failed")


class Careless(Mine):
    def decode(self, requests):
        return [[1, 2] for _ in requests]


class Unfinished(Engine):
    pass
"""
ENTRY_POINTS = """[parity.engines]
mine = my_plugin:Mine
raising = my_plugin:Raising
careless = my_plugin:Careless
unfinished = my_plugin:Unfinished
no-engine = my_plugin:Model
broken = my_missing_module:Engine
command = my_plugin:Raising
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (info := tmp_path / "site" / "my_plugin-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (info.parent / "my_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(info.parent)
    yield
    sys.modules.pop("my_plugin", None)


def test_another_packages_engine_is_run_and_judged(project, tiny_model):
    result = run(project, expect=0, engine="mine", options={"folder": str(tiny_model)})
    assert identity(project, result)["runtime"] == {"plugin": "1.0"}
    result = run(project, expect=1, options={"folder": str(tiny_model), "fault": "head-mapping"})
    assert "divergence" in problems(result)


def test_what_it_raises_while_decoding_is_a_crash(project, tiny_model):
    result = run(project, expect=1, engine="raising", options={"folder": str(tiny_model)})
    assert "kernel launch failed" in problems(result)["crash"]
    assert "a list of Output" in problems(run(project, expect=1, engine="careless"))["malformed"]


@pytest.mark.parametrize(
    ("target", "status", "words"),
    [
        ({"engine": "mime"}, 2, "Did you mean 'mine'?"),
        ({"engine": "llama.cpp"}, 2, "Did you mean 'llama-cpp'?"),
        ({"engine": "unfinished"}, 2, "does not define decode or identity"),
        ({"engine": "no-engine"}, 2, "not a subclass"),
        ({"engine": "broken"}, 3, "my_missing_module"),
        ({"engine": "mine"}, 3, "did not start (TypeError"),
        ({"engine": "command"}, 2, "needs a `command`"),
        ({"engine": "vllm", "command": ["x"]}, 2, "has no setting 'command'"),
        ({"engine": "mine", "dtype": "bf16"}, 2, "write dtype = 'bfloat16'"),
    ],
)
def test_an_engine_that_cannot_be_used_says_why(project, target, status, words):
    assert words in run(project, expect=status, **target)["reason"]
