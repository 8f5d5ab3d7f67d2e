"""Track whether greedy decoding still gives the committed golden token IDs."""

from typing import TYPE_CHECKING

from parity.errors import BadInput, CannotRun, ParityError

if TYPE_CHECKING:
    from parity.api import Checked, check

__version__ = "0.1.0"
__all__ = ["BadInput", "CannotRun", "Checked", "ParityError", "check"]


def __getattr__(name: str) -> object:
    """The API loads on first use, since every command and every pytest run imports this file."""
    if name not in __all__:
        raise AttributeError(f"module 'parity' has no attribute '{name}'")
    from parity import api

    return getattr(api, name)
