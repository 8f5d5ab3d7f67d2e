"""The guard's rules for protected values: each change is covered exactly, old value to new, by a new revision."""

from dataclasses import dataclass
from shlex import quote

from parity.review.chains import routes
from parity.review.changes import describe
from parity.review.log.event_log import EventLog, Finding
from parity.review.log.events import StoredEvent
from parity.review.permits import is_new_model
from parity.review.records import Violation
from parity.review.rules import route_objection
from parity.review.state import state_of
from parity.schema.review import Change, Revision
from parity.workspace.items import split_key


@dataclass(frozen=True)
class Coverage:
    book: EventLog
    landed: EventLog
    """The events of the base alone."""
    ref: str

    def violation(self, change: Change, *, changed_in_base: bool) -> Violation | None:
        spent = {each.id for each in self.landed.approved_revisions([change.key])}
        covering = routes(self.book, change.key, change.old, change.new, spent)
        if not covering:
            rule, advice = self._why_uncovered(change, changed_in_base)
            return Violation(change.path, rule, describe(change) + advice)
        live = self._live(split_key(change.key)[1])
        objections = [route_objection(self.book, route, live, refresh=change.refresh) for route in covering]
        if None in objections or (first := objections[0]) is None:
            return None
        approved = f"{describe(change)}, and revision {first.revision.short} is approved."
        return Violation(change.path, first.rule, f"{approved} But {first.reason}. {first.advice}")

    def _live(self, row: str) -> list[Finding]:
        """The row's findings, apart from those that the base had already closed."""
        closed = {each.id for each in self.landed.findings_of(row) if not state_of(self.landed, each).is_open}
        return [finding for finding in self.book.findings_of(row) if finding.id not in closed]

    def _why_uncovered(self, change: Change, changed_in_base: bool) -> tuple[str, str]:
        """A rule, and the rest of the sentence that describes the change."""
        ref = quote(self.ref)
        revise = f"`parity revise --base {ref} --reason TEXT`"
        if not self.book.trust.signers:
            advice = "Undo it, or land signers first with `parity signer add`."
            return "needs-revision", f", and the base has no signers to approve that. {advice}"
        exact = self._revisions_of(change)
        unapproved = [each for each in exact if not self.book.approvals(each)]
        if waiting := [each for each in unapproved if not self.book.rejections(each)]:
            short = waiting[-1].short
            return "needs-approval", f", and revision {short} awaits a second signer: `parity review {short}`."
        if unapproved:
            rejected = f"{self.book.rejections(unapproved[-1])[0].signer} rejected revision {unapproved[-1].short}"
            return "rejected", f", and {rejected}. Undo it, or settle that review."
        if changed_in_base:
            return "needs-revision", f", both here and in the base. Run `git merge {ref}` or rebase, and then {revise}."
        if exact:
            used = f"Revision {exact[-1].short} approved that once, and an approval works once"
            return "needs-revision", f". {used}. Make a new one: {revise}."
        if change.new and is_new_model(change):
            revise = f"`parity golden propose {split_key(change.key)[1]} --base {ref} --reason TEXT`"
        advice = f" without an approved revision. Undo it, or run {revise} and have a second signer approve."
        if change.refresh:
            advice += " It changes IDs for the same pin and prompts, so the revision must name a diagnosed finding."
        return "needs-revision", advice

    def _revisions_of(self, change: Change) -> list[StoredEvent[Revision]]:
        wanted = (change.key, change.old, change.new)
        return [
            revision
            for revision in self.book.revisions
            if wanted in ((each.key, each.old, each.new) for each in revision.event.changes)
        ]
