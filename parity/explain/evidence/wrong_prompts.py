"""A few prompts that are wrong from their first token while the rest are clean, which points to the tokenizer."""

import numpy as np

from parity.explain.causes import Cause
from parity.explain.recorded_run import RecordedRun

TEXT_ENGINES = ("ollama", "openai")
"""These tokenize each prompt themselves."""
_MOST_WRONG, _FEWEST_CLEAN = 1 / 3, 3
_LEAST_CONTRAST = 5


def few_wrong_prompts(run: RecordedRun) -> list[Cause]:
    """Return `prompt-tokens` if that is the pattern of the error. A fault of arithmetic would touch every prompt."""
    spans = {index: span for index, span in run.errors.spans.items() if np.isfinite(run.ratios[span]).any()}
    wrong = [index for index, span in spans.items() if not run.is_clean(span)]
    if not wrong or len(wrong) > _MOST_WRONG * len(spans) or len(spans) - len(wrong) < _FEWEST_CLEAN:
        return []
    prompts, inside = run.oracle.golden.prompts, np.isin(run.errors.prompts, wrong)
    # Any other engine has a text to tokenize only where the prompt was written as one.
    if run.target.engine not in TEXT_ENGINES and not all(prompts[index].tokenized for index in wrong):
        return []
    lengths = {index: len(prompts[index].prompt_ids) for index in spans}
    # If only the longest prompts are wrong, their length is the likelier reason.
    if min(lengths[index] for index in wrong) > max(lengths[index] for index in spans if index not in wrong):
        return []
    least = _LEAST_CONTRAST * max(run.ratio(~inside), 1)
    if not all(run.ratios[spans[index].start] > least for index in wrong):
        return []
    where = f"prompt{'s' * (len(wrong) > 1)} {', '.join(map(str, wrong))}"
    evidence = (
        f"the error is {run.ratio(inside):.3g} times the noise in {where}, from the first token on, "
        f"and {run.ratio(~inside):.2g} times in the other {len(spans) - len(wrong)} prompts"
    )
    return [Cause("prompt-tokens", "the engine seems to read some prompts as other tokens", evidence, where)]
