"""Closing findings and reviewing changes: `discard`, `diagnose`, `revise`, `review`, `guard`, `golden` and `signer`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from parity.cli.common import (
    Json,
    Key,
    ReferenceBackend,
    Row,
    WeightsFolder,
    command_line,
    find_workspace,
    group,
    say,
    say_json,
    say_lines,
)
from parity.cli.rows import AcceptIncomplete
from parity.errors import FAILED, OK, BadInput
from parity.store.host.console import note

if TYPE_CHECKING:
    from parity.review.actions.review import ReviewResult
    from parity.store.records.review import Revision, StoredEvent
    from parity.store.workspace.root import Workspace

app = group()
_FINDING = re.compile(r"[^/]+-.+-[0-9a-f]{6}")

FindingIds = Annotated[
    list[str], typer.Argument(metavar="FINDING...", help="The findings' IDs, as `parity status` shows them.")
]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the reviewer.")]
Findings = Annotated[
    list[str] | None,
    typer.Option("--finding", metavar="FINDING", help="An open finding that the change bears on. Repeatable."),
]
Supersede = Annotated[bool, typer.Option("--supersede", help="The new pin or contract replaces the finding's.")]
Base = Annotated[
    str | None, typer.Option(metavar="REF", help="Cover edits since this branch left REF. Default: the trunk.")
]
golden_app = group("Capture a row's first oracle, or propose a golden for review.")

FromTarget = Annotated[
    str | None, typer.Option(metavar="T", help="Capture the oracle from this trusted target, not from the reference.")
]
signer_app = group("Edit the list of people who may sign.")

Who = Annotated[str, typer.Argument(metavar="WHO", help="One person, usually by e-mail address.")]
PublicKey = typer.Argument(metavar="PUBLIC_KEY_FILE", help="An SSH public key, such as ~/.ssh/id_ed25519.pub.")
_NEXT_STEP = "The first signers land without review. Any later change needs `parity revise --reason TEXT`."


def show_revision(workspace: "Workspace", stored: "StoredEvent[Revision]", as_json: bool) -> None:
    from parity.cli.report.review_summary import warning_lines
    from parity.review.diff.changes import describe
    from parity.review.log.working_log import WorkingEventLog

    for warning in warning_lines(WorkingEventLog(workspace), stored):
        note(warning)
    if as_json:
        changes = [change.key for change in stored.event.changes]
        return say_json({"id": stored.id, "changes": changes, "diagnosis": stored.event.diagnosis})
    say_lines([f"signed revision {stored.short}:", *(f"  {describe(change)}" for change in stored.event.changes)])
    if diagnosis := stored.event.diagnosis:
        say(f"signed diagnosis {diagnosis[:12]}, with the cause anchor. The revision's review covers it.")
    say(f"next, commit it and ask a second signer: parity review {stored.short}")


@app.command()
def discard(findings: FindingIds, as_json: Json = False) -> None:
    """Drop findings that are not yet committed."""
    from parity.review.actions.findings import discard
    from parity.review.log.working_log import WorkingEventLog

    log = WorkingEventLog(find_workspace())
    found = [log.finding(name) for name in dict.fromkeys(findings)]
    discard(log.workspace, *findings)
    if as_json:
        return say_json({"discarded": findings[0], "findings": [each.id for each in found]})
    say_lines(f"discarded {each.id}. Its target shows as failing until it passes a run." for each in found)
    say(f"to take its failing runs out of the status too: parity forget {found[0].row} --target {found[0].target}")


@app.command()
def diagnose(
    findings: FindingIds,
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
    """Sign one diagnosis of one or more findings: their cause, evidence and remedy."""
    from parity.review.actions.diagnose import DiagnosisInput, diagnose
    from parity.review.log.working_log import WorkingEventLog

    # `--evidence A B` leaves B among the arguments, and so does a summary without quotes.
    workspace = find_workspace()
    known = WorkingEventLog(workspace).findings
    extra = [name for name in findings[1:] if name not in known and not _FINDING.fullmatch(name)]
    if extra and not evidence:
        raise BadInput(f"unexpected argument '{extra[0]}'. Put a summary of several words in quotes.")
    diagnosis = DiagnosisInput(cause, summary, remedy, [*(evidence or ()), *extra], others or [])
    stored = diagnose(workspace, [name for name in findings if name not in extra], diagnosis, key)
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
    names: Annotated[list[str], typer.Argument(metavar="ID...", help="Diagnoses, revisions or diagnosed findings.")],
    approve: Annotated[bool, typer.Option("--approve", help="Sign an approval.")] = False,
    reject: Annotated[bool, typer.Option("--reject", help="Sign a rejection, which blocks it.")] = False,
    comment: Annotated[str, typer.Option(metavar="TEXT", help="Kept with the decision.")] = "",
    full: Annotated[bool, typer.Option("--full", help="Show every moved token and every run.")] = False,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Show what would be signed, or approve or reject it."""
    from parity.cli.report.review_summary import summarize
    from parity.cli.report.reviews import review_lines, summary_lines
    from parity.review.actions.review import decide, subjects_of
    from parity.review.log.working_log import WorkingEventLog

    if approve and reject:
        raise BadInput("pass --approve or --reject, not both.")
    log = WorkingEventLog(find_workspace())
    summaries = [summarize(log, subject) for subject in subjects_of(log, names)]
    if approve or reject:
        ids = [each.subject.id for each in summaries]
        decisions = decide(log.workspace, ids, "approve" if approve else "reject", comment, key)
        if as_json:
            return say_json(_decisions_json(decisions))
        for summary, decision in zip(summaries, decisions, strict=True):
            say_lines([*summary_lines(summary), *_decision_lines(log.workspace, decision)])
        return None
    texts = ["\n".join(review_lines(each, everything=full)) for each in summaries]
    if as_json:
        shown = [
            {"id": each.subject.id, "subject": each.subject.content, "text": text}
            for each, text in zip(summaries, texts, strict=True)
        ]
        return say_json({**shown[-1], "text": "\n\n".join(texts), "reviews": shown})
    say("\n\n".join(texts))
    shorts = " ".join(each.subject.short for each in summaries)
    return say(f"nothing was signed. To decide: parity review {shorts} --approve (or --reject)")


def _decisions_json(decisions: "list[ReviewResult]") -> dict[str, object]:
    """Return the last decision's IDs and what holds for all of them. `reviews` has each by itself."""

    def together(some: "list[ReviewResult]") -> dict[str, object]:
        return {
            "id": some[-1].review.id,
            "subject": some[-1].subject.id,
            "approved": all(each.standing for each in some),
            "self_reviewed": any(each.self_reviewed for each in some),
            "installed": [path for each in some for path in each.installed],
        }

    return together(decisions) | {"reviews": [together([each]) for each in decisions]}


def _decision_lines(workspace: "Workspace", decision: "ReviewResult") -> Iterator[str]:
    is_approval = decision.review.event.decision == "approve"
    yield from (f"{'installed' if workspace.has(path) else 'removed'} {path}" for path in decision.installed)
    verb = "approved" if is_approval else "rejected"
    yield f"{decision.review.signer} {verb} {decision.subject.short}. Commit the result."
    if is_approval and decision.self_reviewed:
        yield "it is self-reviewed, and reports will say so"
    if is_approval and not decision.standing:
        yield "another signer's rejection still blocks it"


@app.command()
def guard(
    base: Annotated[str, typer.Option(metavar="REF", help="The branch that this one will merge into.")],
    as_json: Json = False,
) -> None:
    """Block protected changes that no approved revision covers."""
    from parity.cli.report.guard import freed_json, guard_lines, job_summary
    from parity.review.guard import guard
    from parity.store.host import actions

    workspace = find_workspace()
    result = guard(workspace, base)
    violations = result.violations
    if as_json:
        say_json({"ok": not violations, "violations": violations, "freed": freed_json(result)})
    else:
        say_lines(guard_lines(result))
    if actions.in_actions():
        for each in violations:
            place, title = actions.checkout_path(workspace.root / each.path), f"parity guard: {each.rule}"
            print(actions.annotation("error", each.message, file=place, title=title))
        actions.write_summary(job_summary(workspace, result))
    raise typer.Exit(FAILED if violations else OK)


@golden_app.command()
def capture(
    row: Row,
    weights: WeightsFolder = None,
    backend: ReferenceBackend = "cpu",
    from_target: FromTarget = None,
    accept_incomplete: AcceptIncomplete = False,
    as_json: Json = False,
) -> None:
    """Capture a row's first oracle. It never overwrites one."""
    from parity.run.rows.goldens import CaptureOptions, capture_first

    path = capture_first(find_workspace(), row, CaptureOptions(weights, backend, from_target, accept_incomplete))
    return say_json({"path": path}) if as_json else say(f"wrote {path}")


@golden_app.command()
def propose(
    context: typer.Context,
    reason: Reason,
    rows: Annotated[list[str] | None, typer.Argument(metavar="ROW...", help="The row, or rows for anchors.")] = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="T",
            help="Propose this target's anchor, as T or ROW/T. Repeatable. Default: the row's oracle.",
        ),
    ] = None,
    rounding: Annotated[
        bool, typer.Option("--rounding", help="Diagnose and propose every moved anchor that explain calls rounding.")
    ] = False,
    findings: Findings = None,
    supersede: Supersede = False,
    base: Base = None,
    weights: WeightsFolder = None,
    backend: ReferenceBackend = "cpu",
    from_target: FromTarget = None,
    accept_incomplete: AcceptIncomplete = False,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Stage goldens beside the real ones. A second signer's approval installs them."""
    from parity.review.actions.revise import RevisionRequest
    from parity.run.rows.goldens import AnchorProposer, CaptureOptions, propose_oracle
    from parity.store.records.job import RunOptions

    rows = rows or []
    workspace, request = find_workspace(), RevisionRequest(reason, key, findings or [], supersede, base)
    proposer = AnchorProposer(workspace, request, RunOptions(command_line(context), weights))
    if rounding and (targets or findings):
        raise BadInput("--rounding chooses the targets and the findings itself. Give it rows, or nothing.")
    if from_target and (rounding or targets):
        raise BadInput("--from-target proposes an oracle, so it does not go with --target or --rounding.")
    if rounding:
        revision = proposer.for_rounding(rows)
    elif targets:
        revision = proposer.for_targets([each for target in targets for each in _in_rows(target, rows)])
    elif len(rows) == 1:
        options = CaptureOptions(weights, backend, from_target, accept_incomplete)
        revision = propose_oracle(workspace, rows[0], request, options)
    else:
        raise BadInput("name one row for its oracle, or pass --target T or --rounding for anchors.")
    show_revision(workspace, revision, as_json)


def _in_rows(target: str, rows: list[str]) -> list[tuple[str, str]]:
    """Return the rows and the target that a `--target` stands for."""
    row, slash, name = target.rpartition("/")
    if not (slash or rows):
        raise BadInput(f"which row is the target '{target}' in? Name the row, or pass --target ROW/{target}.")
    return [(row, name)] if slash else [(each, name) for each in rows]


@signer_app.command()
def add(who: Who, key_file: Annotated[Path, PublicKey], as_json: Json = False) -> None:
    """List a person's key in specs/signers."""
    from parity.review.actions.signers import add_signer

    signer = add_signer(find_workspace(), who, key_file)
    if as_json:
        return say_json({"signer": signer.name, "fingerprint": signer.fingerprint})
    say(f"added {signer.name} ({signer.fingerprint}). {_NEXT_STEP}")


@signer_app.command()
def retire(who: Who, key_file: Annotated[Path | None, PublicKey] = None, as_json: Json = False) -> None:
    """Retire one of a person's keys, or all. It stays listed, so that what it signed still verifies."""
    from parity.review.actions.signers import retire_signer

    retired = retire_signer(find_workspace(), who, key_file)
    if as_json:
        return say_json({"retired": [{"signer": each.name, "fingerprint": each.fingerprint} for each in retired]})
    say_lines([*(f"retired {each.name} ({each.fingerprint})" for each in retired), "next: parity revise --reason TEXT"])


@signer_app.command()
def recover(
    who: Who, key_file: Annotated[Path, PublicKey], reason: Reason, key: Key = None, as_json: Json = False
) -> None:
    """Replace a lost key when too few signers are left to review that. Reports show it from then on."""
    from parity.review.actions.signers import recover

    recovery = recover(find_workspace(), who, key_file, reason, key)
    if as_json:
        return say_json({"id": recovery.id})
    say(f"signed recovery {recovery.short}. The guard blocks it, so an administrator must merge it on its own.")
