"""Everything that an engine in another package needs: `from parity.engines import Engine, Output, ...`.

An engine runs a model and returns token IDs. It never sees the expected tokens and gives no verdict.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from parity.engines.api import *  # noqa: F403

__all__ = [  # noqa: F405
    "BadInput",
    "CannotRun",
    "Engine",
    "EngineFailure",
    "EngineSettings",
    "Evidence",
    "Expected",
    "Identity",
    "Job",
    "Output",
    "ParityError",
    "Problem",
    "Request",
    "Served",
    "ServerEngine",
    "ServerSettings",
    "check_prompt_length",
    "output_of",
    "parse_reply",
    "weights_folder",
]


def __getattr__(name: str) -> object:
    """Import the names on first use, so that commands which run no engine do not load NumPy and httpx."""
    if name not in __all__:
        raise AttributeError(f"module 'parity.engines' has no attribute '{name}'")
    return getattr(import_module("parity.engines.api"), name)
