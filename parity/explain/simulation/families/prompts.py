"""A token that is added to the prompt or dropped from it. These faults need the tokenizer as well as the model."""

from collections.abc import Callable, Iterator
from functools import partial

from parity.explain.simulation.fault import SimulatedFault
from parity.reference.model import Reference


def faults(reference: Reference) -> Iterator[SimulatedFault]:
    def altered(words: str, alter: Callable[[list[int]], list[int]]) -> SimulatedFault:
        return SimulatedFault("prompt-tokens", lambda _: words, prompt=alter)

    sources = (reference.model.config.get_text_config(), reference.tokenizer)
    named = [getattr(source, name, None) for name in ("bos_token_id", "pad_token_id") for source in sources]
    ends = reference.job.eos_ids[:1]
    for token in dict.fromkeys([*(each for each in named if isinstance(each, int)), *ends, 0]):
        if 0 <= token < reference.vocab_size:
            yield altered(f"an extra token, ID {token}, is put before the prompt", partial(list.__add__, [token]))
    if ends:
        yield altered(f"the end token, ID {ends[0]}, is put after the prompt", lambda ids: ids + ends)
    yield altered("the prompt's first token is dropped", lambda ids: ids[1:])
    yield altered("the prompt's first token is doubled", lambda ids: ids[:1] + ids)
