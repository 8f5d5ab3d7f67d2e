import re
import sys
import tomllib

from testkit.project import CHECKOUT
from tests.support.engines import run


def test_the_manuals_example_engine_passes(with_cases):
    source, manual = (CHECKOUT / "examples/engine.py").read_text(), (CHECKOUT / "docs/guides/engines.md").read_text()
    target = tomllib.loads(re.search(r"\[targets\.example]\n(.*?)```", manual, re.DOTALL)[1])
    with_cases.write("examples/engine.py", source)
    target["command"][0] = sys.executable
    assert set(run(with_cases, expect=0, **target)["cases"].values()) == {"pass"}
