"""Runs that are decoded once, kept as receipts, and judged again as often as one likes."""

import sys
from contextlib import chdir, redirect_stdout

from msgspec.structs import replace

from parity.cli import execute
from parity.judge.verdict import judge
from parity.run.measure import LoadedTarget
from parity.run.pipeline import make_receipt
from parity.store.ledger import receipts
from parity.store.ledger.index import Ledger
from parity.store.records.golden import TOP_K
from parity.store.records.trace import Output, Trace
from parity.store.workspace.protected import row_items
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_job, read_row, render_row, row_path
from testkit.rounding import with_fewer

# The problems that judging finds again.
_JUDGED = {"divergence", "drift", "prompt-drift", "stretch-drift", "gap", "not-argmax", "fingerprint"}
_JUDGED |= {"noise", "choices"}


def add_row(folder, row, *arguments):
    folder.mkdir(parents=True, exist_ok=True)
    with chdir(folder), redirect_stdout(sys.stderr):
        assert execute(["init"]) == execute(["add", row, *map(str, arguments)]) == 0


def subject_for(folder, row_name, name, target):
    row = read_row(workspace := Workspace(folder), row_name)
    row = replace(row, targets=row.targets | {name: target})
    workspace.write(row_path(row_name), render_row(row))
    return LoadedTarget.load(read_job(workspace, row_name, name))


def receipt_of(subject):
    """The receipt of the target as it now stands, which is made if there is none."""
    key = f"target:{subject.job.row_name}/{subject.job.target_name}"
    for entry in reversed(Ledger(subject.job.workspace).history(subject.job.row_name, subject.job.target_name)):
        if entry.inputs[key] == row_items(subject.job.workspace, subject.job.row_name)[key].digest:
            return receipts.find(subject.job.workspace, entry.id).receipt
    receipts.store(subject.job.workspace, receipts.to_stored(receipt := make_receipt(subject.job)))
    return receipt


def judged_again(subject, receipt, logprobs=TOP_K):
    """The trace, and today's judgement of it, as if the engine had listed no more than `logprobs` a position."""
    outputs = {stored.index: with_fewer(Output.restored(stored), logprobs) for stored in receipt.outputs}
    trace = Trace(subject.prompts(), outputs, [each for each in receipt.judgement.problems if each.code not in _JUDGED])
    return trace, judge(subject.oracle, subject.target, trace, needs_logprobs=logprobs > 0)


def tightest(judgement):
    return max(judgement.checks, key=lambda check: check.used, default=None)
