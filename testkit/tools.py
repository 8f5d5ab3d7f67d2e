"""Programs that some tests need, and that `.ci/run` installs."""

import os
import shutil

import pytest

from testkit.project import CHECKOUT


def need_tool(name):
    """The program's path. Without it the test is skipped, or fails where PARITY_REQUIRE_TOOLS=1."""
    if found := shutil.which(name) or shutil.which(name, path=CHECKOUT / ".tools/bin"):
        return found
    reason = f"{name} is neither on PATH nor in .tools/bin: scripts/tools installs it"
    if os.environ.get("PARITY_REQUIRE_TOOLS") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
