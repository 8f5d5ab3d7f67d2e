"""Short copies of receipts, for committing. Most of a receipt is outputs, which no rule of the review reads."""

from msgspec.structs import replace

from parity.ledger.receipts import StoredReceipt, to_stored
from parity.schema.judgement import Problem


def abridged(stored: StoredReceipt) -> StoredReceipt:
    """Return a copy without the outputs, with each prompt's first divergence and each case's first problem of a kind.

    A receipt that this would not halve is returned whole.
    """
    receipt, judgement = stored.receipt, stored.receipt.judgement
    if not receipt.outputs:
        return stored
    problems: dict[tuple[str, str | None], Problem] = {}
    for problem in judgement.problems:
        problems.setdefault((problem.code, problem.case), problem)
    prompts = [replace(each, divergences=each.divergences[:1]) for each in judgement.prompts]
    judgement = replace(judgement, prompts=prompts, problems=list(problems.values()))
    short = to_stored(
        replace(receipt, outputs=[], scores=None, uncommitted=None, judgement=judgement, abridges=stored.id)
    )
    return short if 2 * len(short.data) <= len(stored.data) else stored
