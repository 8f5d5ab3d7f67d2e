"""`pytest --parity`: a test for each row and target. Without the flag, nothing more than this file is loaded."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("parity")
    group.addoption("--parity", action="store_true", help="Add a test for each row and target of the workspace.")
    group.addoption("--parity-dir", metavar="DIR", help="Look for the workspace at or above DIR.")
    group.addoption("--parity-backend", metavar="B", help="Only this backend's targets.")
    group.addoption("--parity-target", metavar="T", help="Only this target. It fails where it cannot run.")
    group.addoption("--parity-no-record", action="store_true", help="Judge without opening or closing a finding.")
    group.addoption("--parity-allow-known", action="store_true", help="Expect an open finding's failure, unchanged.")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("parity"):
        from parity.pytest_plugin.items import Collection

        config.addinivalue_line("markers", "parity: a row's target, checked against its golden")
        config.pluginmanager.register(Collection(config), "parity-collection")
