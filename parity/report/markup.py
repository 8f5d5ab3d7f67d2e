"""Putting users' text into GitHub's Markdown. The guard's job imports this, so it needs no third-party package."""

import re

from parity.host.console import printable

_MARKUP = re.compile(r"[\\`*\[\]<>&|~$!\n]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")
"""An underscore inside a word is no markup, and stays readable."""


def code(text: str) -> str:
    """Return the text inside <code>, escaped so that GitHub makes no markup, mention or link of it, even in a table."""
    return "<code>" + _MARKUP.sub(lambda match: f"&#{ord(match[0])};", printable(text)) + "</code>"
