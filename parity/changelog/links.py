"""Links to pull requests: an entry's own, and those that its description cites."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from parity.changelog.document import Document
from parity.changelog.entries import ChangelogEntry
from parity.changelog.problems import ChangelogProblem, Code, quoted
from parity.errors import BadInput

PLACEHOLDER = "XXX"

_NAME = r"[A-Za-z0-9_.-]+"
_REPOSITORY = rf"https?://[A-Za-z0-9.-]+(?::\d+)?/{_NAME}/{_NAME}"
_NUMBER = r"[1-9][0-9]{0,8}"
_LINK = re.compile(rf"({_REPOSITORY})/pull/({_NUMBER})(?:[/?#]\S*|\.diff|\.patch)?")
_PLACEHOLDER_PATTERN = r"(?i:\d*x+|n{3,}|tb[ad]|todo|pending|placeholder\w*|pr_?num\w*|0+|\?+|<[^<>]*>|\$?\{[^{}]*\})"
_UNFILLED = re.compile(rf"(?:\S*/pull/|#)?(?:{_PLACEHOLDER_PATTERN})?/?")
_ADDRESS = re.compile(r"(?:(?!https?:/)[A-Za-z0-9_.:/#?=&%~+@${}<-]|\Ahttps?:/)+|https?:/[A-Za-z0-9_.:/#?=&%~+@${}<-]*")
_MEANT_AS_PULL = re.compile(
    r"(?i)(?:https?:?/+[^/]+|github\.com)/(?:[^/?#]*/){0,2}(?:pull(?![a-z-])|(?:pulls|prs?)/\d)"
)
_SHORTHAND = re.compile(rf"{_NAME}/{_NAME}#{_PLACEHOLDER_PATTERN}")
_ENGINES = ("vllm-project", "sgl-project")


@dataclass(frozen=True, slots=True)
class PullRequest:
    """The pull request that is being checked, as far as it is known."""

    number: int | None = None
    repository: str | None = None
    remote: str | None = None
    """The repository that git's remote suggests. It is used to write a link, but never to reject one."""


@dataclass(frozen=True, slots=True)
class Link:
    repository: str
    number: int


def parse_link(text: str) -> Link | None:
    match = _LINK.fullmatch(text)
    return Link(match[1], int(match[2])) if match else None


def repository_url(name: str) -> str:
    """Return a repository's web address from OWNER/NAME, a URL or a git remote, without any credentials."""
    host = r"(?:(?:\w+://)?(?:[^/]*@)?(?P<host>[A-Za-z0-9.-]+)(?::\d+/|[:/]))?"
    if not (match := re.fullmatch(rf"{host}(?P<path>{_NAME}/{_NAME}?)(?:\.git)?/?", name)):
        raise BadInput("the repository must be given as OWNER/NAME, or by its address.")
    return f"https://{match['host'] or 'github.com'}/{match['path']}"


def _normalized(repository: str) -> str:
    return repository.lower().partition("://")[2].removeprefix("www.")


class LinkCheck:
    def __init__(
        self, document: Document, pull: PullRequest, old: list[ChangelogEntry], new: list[ChangelogEntry]
    ) -> None:
        self._document, self._number, self._repository = document, pull.number, pull.repository
        self._old = [link for entry in old if (link := parse_link(entry.url))]
        # What the file already says goes before the remote, which is often a fork.
        latest = self._old or [link for entry in new if (link := parse_link(entry.url))]
        self.repository = pull.repository or (latest[-1].repository if latest else pull.remote)
        """The repository to write links to."""
        # A repository can be renamed, and old entries show the names that it has had.
        self._own_repositories = {
            _normalized(name) for name in (*(link.repository for link in self._old), pull.repository) if name
        }

    def expected_link(self, entry: ChangelogEntry) -> str | None:
        """Return the link that a new entry should have, if it is known."""
        linked = re.match(rf"({_REPOSITORY})/(?:pulls?|issues)\b", entry.url)
        repository = linked[1] if linked and not self._is_foreign(linked[1]) else self.repository
        return f"{repository}/pull/{self._number}" if repository and self._number else None

    def check_link(self, entry: ChangelogEntry) -> Iterator[ChangelogProblem]:
        """Yield the problem with a new entry's `pr-link`, if it has one."""
        if entry.link is None:
            return
        link, expected = parse_link(entry.url), self.expected_link(entry)
        advice = f"It should be {expected}." if expected else "It should be https://github.com/OWNER/REPO/pull/NUMBER."
        code: Code
        if link is None:
            code, message = self._unusable(entry.url)
        elif self._number and link.number != self._number:
            code, message = "wrong-pr-link", f"the link is to pull request {link.number}, but this is {self._number}."
        elif self._is_foreign(link.repository):
            message = f"the link is to another repository, {link.repository}."
            # Without old entries, the name may be a former one. Without the present name, it may be a new one.
            sure = (self._repository and self._old) or link.repository.split("/")[3].lower() in _ENGINES
            code = "wrong-pr-link" if sure else "doubtful-pr-link"
        elif not self._number and any(old.number == link.number for old in self._old):
            code, message = "doubtful-pr-link", f"an old entry also links to pull request {link.number}."
            advice = "Was this one copied from it?"
        else:
            return
        yield ChangelogProblem(code, self._document.name, entry.link.line, f"{message} {advice}", expected)

    def check_changed_link(self, entry: ChangelogEntry) -> Iterator[ChangelogProblem]:
        """Check an old entry's changed link. Any pull request will do, since the one that added it is unknown."""
        if parse_link(entry.url) is None:
            code, message = self._unusable(entry.url)
            line = entry.link.line if entry.link else entry.line
            yield ChangelogProblem(
                code, self._document.name, line, f"{message} Link to the pull request that added the entry."
            )

    def check_citations(self, entry: ChangelogEntry) -> Iterator[ChangelogProblem]:
        """Yield a problem for each malformed link to a pull request in an entry's description."""
        for text in entry.description:
            for found in _ADDRESS.findall(text.value):
                address = found.rstrip(".:?<").lstrip("<")
                if _is_malformed(address):
                    message = f"{quoted(address)} is not a link of the form https://github.com/OWNER/REPO/pull/NUMBER."
                    line = self._document.line_of(text.node, address)
                    yield ChangelogProblem("malformed-upstream-link", self._document.name, line, message)

    def _is_foreign(self, repository: str) -> bool:
        return bool(self._own_repositories) and _normalized(repository) not in self._own_repositories

    @staticmethod
    def _unusable(url: str) -> tuple[Code, str]:
        if _UNFILLED.fullmatch(url):
            return "placeholder-pr-link", f"the link is still {f'a placeholder, {quoted(url)}' if url else 'empty'}."
        return "malformed-pr-link", f"{quoted(url)} is not a link to a pull request."


def _is_malformed(address: str) -> bool:
    if _SHORTHAND.fullmatch(address):
        return True
    if not re.search(r"(?i)git\w{2,4}\.co|vllm-project/|sgl-project/", address) or not _MEANT_AS_PULL.search(address):
        return False
    link = parse_link(address if re.match("(?i)http", address) else f"https://{address}")
    return link is None or not _normalized(link.repository).startswith("github.com/")
