"""Closing findings and reviewing changes: `discard`, `diagnose`, `revise`, `review` and `guard`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from parity.cli.common import Finding, Json, Key, find_workspace, group, say, say_json, say_lines
from parity.errors import FAILED, OK, BadInput
from parity.host.console import note

if TYPE_CHECKING:
    from parity.schema.review import Revision, StoredEvent
    from parity.workspace.root import Workspace

app = group()

Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the reviewer.")]
Findings = Annotated[
    list[str] | None,
    typer.Option("--finding", metavar="FINDING", help="An open finding that the change bears on. Repeatable."),
]
Supersede = Annotated[bool, typer.Option("--supersede", help="The new pin or contract replaces the finding's.")]
Base = Annotated[
    str | None, typer.Option(metavar="REF", help="Cover edits since this branch left REF. Default: the trunk.")
]


def show_revision(workspace: "Workspace", stored: "StoredEvent[Revision]", as_json: bool) -> None:
    from parity.report.reviews import warning_lines
    from parity.review.diff.changes import describe
    from parity.review.log.working_log import WorkingEventLog

    for warning in warning_lines(WorkingEventLog(workspace), stored):
        note(warning)
    if as_json:
        return say_json({"id": stored.id, "changes": [change.key for change in stored.event.changes]})
    say_lines([f"signed revision {stored.short}:", *(f"  {describe(change)}" for change in stored.event.changes)])
    say(f"next, commit it and ask a second signer: parity review {stored.short}")


@app.command()
def discard(finding: Finding, as_json: Json = False) -> None:
    """Drop a finding that is not yet committed."""
    from parity.review.actions.findings import discard
    from parity.review.log.working_log import WorkingEventLog

    workspace = find_workspace()
    found = WorkingEventLog(workspace).finding(finding)
    discard(workspace, finding)
    if as_json:
        return say_json({"discarded": finding})
    say(f"discarded {finding}. Its target shows as failing until it passes a run.")
    say(f"to take its failing runs out of the status too: parity forget {found.row} --target {found.target}")


@app.command(context_settings={"allow_extra_args": True})
def diagnose(
    context: typer.Context,
    finding: Finding,
    cause: Annotated[
        Literal["product", "artifact", "anchor", "contract", "environment"],
        typer.Option(help="What is wrong: product, artifact, anchor, contract or environment."),
    ],
    summary: Annotated[str, typer.Option(metavar="TEXT", help="What went wrong.")],
    remedy: Annotated[str, typer.Option(metavar="TEXT", help="What will be done about it.")] = "",
    evidence: Annotated[
        list[str] | None, typer.Option(metavar="RECEIPT...", help="Runs of this target. Default: the finding's own.")
    ] = None,
    others: Annotated[list[str] | None, typer.Option("--context", metavar="RECEIPT", help="Any other run.")] = None,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Sign a diagnosis of a finding: its cause, evidence and remedy."""
    from parity.review.actions.diagnose import DiagnosisInput, diagnose

    if context.args and not evidence:
        raise BadInput(f"unexpected argument '{context.args[0]}'. Put a summary of several words in quotes.")
    diagnosis = DiagnosisInput(cause, summary, remedy, [*(evidence or ()), *context.args], others or [])
    stored = diagnose(find_workspace(), finding, diagnosis, key)
    if as_json:
        return say_json({"id": stored.id})
    say(f"signed diagnosis {stored.short}. Next, commit it and ask a second signer: parity review {stored.short}")


@app.command()
def revise(
    reason: Reason,
    findings: Findings = None,
    supersede: Supersede = False,
    base: Base = None,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Sign a revision that covers protected edits made by hand."""
    from parity.review.actions.revise import RevisionRequest, revise

    workspace = find_workspace()
    show_revision(workspace, revise(workspace, RevisionRequest(reason, key, findings or [], supersede, base)), as_json)


@app.command()
def review(
    name: Annotated[str, typer.Argument(metavar="ID", help="A diagnosis, a revision, or a diagnosed finding.")],
    approve: Annotated[bool, typer.Option("--approve", help="Sign an approval.")] = False,
    reject: Annotated[bool, typer.Option("--reject", help="Sign a rejection, which blocks it.")] = False,
    comment: Annotated[str, typer.Option(metavar="TEXT", help="Kept with the decision.")] = "",
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Show what would be signed, or approve or reject it."""
    from parity.report.reviews import subject_lines
    from parity.review.actions.review import decide, subject_of
    from parity.review.log.working_log import WorkingEventLog

    if approve and reject:
        raise BadInput("pass --approve or --reject, not both.")
    log = WorkingEventLog(find_workspace())
    subject = subject_of(log, name)
    lines = list(subject_lines(log, subject))
    if not approve and not reject:
        if as_json:
            return say_json({"id": subject.id, "subject": subject.content, "text": "\n".join(lines)})
        return say_lines(
            [*lines, f"nothing was signed. To decide: parity review {subject.short} --approve (or --reject)"]
        )
    decision = decide(log.workspace, subject.id, "approve" if approve else "reject", comment, key)
    if as_json:
        details = {
            "approved": decision.standing,
            "self_reviewed": decision.self_reviewed,
            "installed": decision.installed,
        }
        return say_json({"id": decision.review.id, "subject": subject.id, **details})
    say_lines(lines)
    say_lines(f"{'installed' if log.workspace.has(path) else 'removed'} {path}" for path in decision.installed)
    say(f"{decision.review.signer} {'approved' if approve else 'rejected'} {subject.short}. Commit the result.")
    if approve and decision.self_reviewed:
        say("it is self-reviewed, and reports will say so")
    if approve and not decision.standing:
        say("another signer's rejection still blocks it")


@app.command()
def guard(
    base: Annotated[str, typer.Option(metavar="REF", help="The branch that this one will merge into.")],
    as_json: Json = False,
) -> None:
    """Block protected changes that no approved revision covers."""
    from parity.host import actions
    from parity.review.guard import guard

    workspace = find_workspace()
    violations = guard(workspace, base)
    if as_json:
        say_json({"ok": not violations, "violations": violations})
    else:
        say_lines(f"{each.path}: [{each.rule}] {each.message}" for each in violations)
        say(f"blocked, with {len(violations)} to fix" if violations else "ok: no unreviewed protected change")
    for each in violations if actions.in_actions() else ():
        place, title = actions.checkout_path(workspace.root / each.path), f"parity guard: {each.rule}"
        print(actions.annotation("error", each.message, file=place, title=title))
    raise typer.Exit(FAILED if violations else OK)
