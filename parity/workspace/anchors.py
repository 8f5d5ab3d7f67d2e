"""Reading an anchor. After the row's prompts are edited, the anchor still applies to those that are unchanged."""

from collections.abc import Callable

from msgspec.structs import replace

from parity.errors import BadInput
from parity.schema.golden import Expected, Golden
from parity.workspace.goldens import read_golden
from parity.workspace.tree import Tree

_MATCH_BY: tuple[Callable[[Expected], object], ...] = (
    lambda prompt: (prompt.prompt_ids, prompt.case, prompt.batch),
    lambda prompt: prompt.prompt_ids,
)


def read_anchor(tree: Tree, path: str, row_name: str, oracle: Golden, *, exact: bool) -> Golden:
    """Return an anchor with the oracle's prompts, in the oracle's order. `exact` is the target's gate without it."""
    anchor = read_golden(tree, path)
    if anchor.pin != oracle.pin:
        raise BadInput(
            f"the pin of row '{row_name}' changed after {path} was made. Undo that edit, "
            f"or have it reviewed: `parity golden propose {row_name} --reason TEXT`."
        )
    if anchor.suite == oracle.suite:
        if [each.prompt_ids for each in anchor.prompts] != [each.prompt_ids for each in oracle.prompts]:
            raise BadInput(f"corrupt golden: {path} does not hold the oracle's prompts. Restore it from git.")
        return anchor
    kept, prompts, held = unchanged_prompts(anchor, oracle), [], {}
    for index, prompt in enumerate(oracle.prompts):
        own = kept[index].output[: prompt.tokens] if index in kept else []
        has_ended = index in kept and (len(own) < kept[index].tokens or own[-1][0] in oracle.eos_ids)
        rest = [] if has_ended else prompt.output[len(own) :]
        prompts.append(replace(prompt, output=own + rest))
        if not has_ended and len(own) < prompt.tokens and not (exact and prompts[-1].ids == prompt.ids):
            held[index] = len(own)
    return replace(anchor, suite=oracle.suite, prompts=prompts, held=held)


def unchanged_prompts(anchor: Golden, oracle: Golden) -> dict[int, Expected]:
    """Return the anchor's entry for each of the oracle's prompts that it has, by the oracle's index."""
    left, kept = list(anchor.prompts), {}
    for key in _MATCH_BY:
        for index, prompt in enumerate(oracle.prompts):
            if index not in kept and (match := next((each for each in left if key(each) == key(prompt)), None)):
                kept[index] = match
                left.remove(match)
    return kept
