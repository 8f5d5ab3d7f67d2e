"""`parity changelog`: check a performance changelog, and draft its entries."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from parity.cli.common import Json, group, say, say_json
from parity.errors import FAILED, OK, BadInput, unknown
from parity.store.host import actions
from parity.store.host.console import note
from parity.store.host.words import count

if TYPE_CHECKING:
    from parity.changelog.check import ChangelogCheck
    from parity.changelog.problems import ChangelogProblem

app = group("Check a performance changelog against the configs that it describes.")

Files = Annotated[list[Path], typer.Argument(metavar="FILE", help="The changelog.")]
Configs = Annotated[
    list[Path] | None,
    typer.Option("--config", metavar="FILE...", help="The config files. Default: this workspace's rows and targets."),
]
Number = Annotated[
    int | None,
    typer.Option("--pr", metavar="N", min=1, max=10**9 - 1, help="This pull request. Default: the Actions event's."),
]
Repo = Annotated[
    str | None,
    typer.Option("--repo", metavar="OWNER/NAME", help="The repository that links lead to. Default: the Actions job's."),
]


@app.command()
def check(
    files: Files,
    configs: Configs = None,
    number: Number = None,
    base: Annotated[
        str | None, typer.Option(metavar="REF", help="Check only what is new since this branch left REF.")
    ] = None,
    repo: Repo = None,
    fix: Annotated[bool, typer.Option("--fix", help="Remove duplicate keys and correct links, in place.")] = False,
    warn: Annotated[list[str] | None, typer.Option(metavar="CODE", help="Report CODE as a warning only.")] = None,
    as_json: Json = False,
) -> None:
    """Check each new entry's keys, link and images."""
    from parity.changelog import edit
    from parity.changelog.check import ChangelogCheck
    from parity.changelog.document import Document, Unreadable
    from parity.changelog.problems import CODES, WARNINGS

    for code in warn or ():
        if code not in CODES:
            raise unknown("code", code, CODES, "--warn")
    try:
        checked = _load(files, configs, number, base, repo)
    except Unreadable as error:
        _annotate("error", error.reason, as_json, error.file, error.line)
        raise
    found, fixed = checked.problems(), list["ChangelogProblem"]()
    if fix:
        data, fixed = edit.apply_fixes(checked, found)
        if fixed:
            edit.save(files[0], data)
            checked = ChangelogCheck(Document(data, str(files[0])), checked.catalog, checked.base, checked.pull)
            found = checked.problems()
    warning_codes = WARNINGS.union(warn or ())
    errors, warnings = [p for p in found if p.code not in warning_codes], [p for p in found if p.code in warning_codes]
    _report(checked, errors, warnings, fixed, as_json)
    raise typer.Exit(FAILED if errors else OK)


@app.command()
def add(
    files: Files,
    configs: Configs = None,
    number: Number = None,
    base: Annotated[
        str, typer.Option(metavar="REF", help="Describe what changed since this branch left REF.")
    ] = "HEAD",
    repo: Repo = None,
    messages: Annotated[
        list[str] | None, typer.Option("--message", "-m", metavar="TEXT", help="A line of description. Repeatable.")
    ] = None,
    keys: Annotated[
        list[str] | None, typer.Option("--key", metavar="KEY", help="A key to list. Default: the changed configs.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the entry and write nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Append an entry drafted from the changes to the configs."""
    from parity.changelog import edit
    from parity.changelog.edit import draft_entry

    checked = _load(files, configs, number, base, repo, create=True)
    draft = draft_entry(checked, keys or [], messages or [])
    if not dry_run:
        edit.save(files[0], edit.append(checked.document, draft))
    if as_json:
        entry = {"config-keys": draft.keys, "description": draft.description, "pr-link": draft.link}
        say_json({"entry": entry, "written": not dry_run})
    else:
        say(edit.render(checked.document, draft).rstrip("\n"))
    for text in checked.base.notes if checked.base else ():
        note(text)
    if not dry_run:
        later = " Once the pull request is open, `check --base REF --pr N --fix` fills in its link."
        note(f"Added to {files[0]}.{'' if checked.pull.number else later}")


def _load(
    files: list[Path], configs: list[Path] | None, number: int | None, base: str | None, repo: str | None,
    *, create: bool = False,
) -> "ChangelogCheck":  # fmt: skip
    from parity.changelog.check import ChangelogCheck
    from parity.changelog.configs import Sources
    from parity.changelog.document import Document
    from parity.changelog.links import PullRequest, repository_url
    from parity.store.host.files import read_bytes

    # An option takes one value, so the rest of `--config A B C` arrives as arguments.
    path, *more = files
    if more and not configs:
        raise BadInput(f"give one changelog, and the config files after --config: {more[0]} is one too many.")
    document = Document(b"" if create and not path.exists() else read_bytes(path), str(path))
    sources = Sources(path, [*(configs or ()), *more])
    repository = repository_url(repo) if repo else actions.repository_url()
    pull = PullRequest(number or actions.pull_request_number(), repository, sources.remote())
    return ChangelogCheck(document, sources.catalog, None if base is None else sources.base(base), pull)


def _report(
    checked: "ChangelogCheck",
    errors: list["ChangelogProblem"],
    warnings: list["ChangelogProblem"],
    fixed: list["ChangelogProblem"],
    as_json: bool,
) -> None:
    reminder, notes = checked.reminder(), checked.notes()
    levels: dict[actions.Level, list[ChangelogProblem]] = {"error": errors, "warning": warnings}
    for level, problems in levels.items():
        for problem in problems:
            _annotate(level, problem.message, as_json, problem.file, problem.line, problem.code)
    if reminder:
        _annotate("notice", reminder, as_json)
    if as_json:
        lists = {"problems": errors, "warnings": warnings, "fixed": fixed}
        say_json({"ok": not errors, "checked": len(checked.new), **lists, "reminder": reminder, "notes": notes})
        return
    for label, problems in (("fixed", fixed), *levels.items()):
        for problem in problems:
            say(f"{problem.file}:{problem.line}: {label}: {problem.code}: {problem.message}")
    for text in [*notes, *([reminder] if reminder and not actions.in_actions() else [])]:
        say(text)
    new = "new " if checked.base else ""
    entries = count(len(checked.new), f"{new}entry", f"{new}entries")
    say(f"Checked {entries}: {count(len(errors), 'error')}, {count(len(warnings), 'warning')}.")


def _annotate(
    level: actions.Level, message: str, as_json: bool, file: str = "", line: int | None = None, title: str | None = None
) -> None:
    if actions.in_actions():
        command = actions.annotation(
            level, message, file=file and actions.checkout_path(Path(file)), line=line, title=title
        )
        print(command, file=sys.stderr if as_json else sys.stdout, flush=True)
