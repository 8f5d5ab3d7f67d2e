"""Programs that some tests need, and that `.ci/run` installs."""

import os
import shutil

import pytest

from testkit.project import CHECKOUT


def need_tool(name, folder=".tools/bin"):
    """The program's path. Without it the test is skipped, or fails where PARITY_REQUIRE_TOOLS=1."""
    if found := shutil.which(name) or shutil.which(name, path=CHECKOUT / folder):
        return found
    reason = f"{name} is neither on PATH nor in {folder}: scripts/tools installs it"
    if os.environ.get("PARITY_REQUIRE_TOOLS") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
