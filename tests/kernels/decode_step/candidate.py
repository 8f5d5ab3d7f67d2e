"""Right and wrong kernels for this task."""

from pathlib import Path

import torch

from parity.kernels.harness.loading import load_module

run = load_module(Path(__file__).with_name("baseline.py")).run


def returns_a_tuple(ids, fp8, int8, **rest):
    own = [torch.empty_like(one) for one in (ids, fp8, int8)]
    run(*own, **rest)
    return own


def returns_a_dictionary(**arguments):
    return dict(reversed([*zip(("ids", "fp8", "int8"), returns_a_tuple(**arguments), strict=True)]))


def returns_what_it_updates_too(**arguments):
    return *returns_a_tuple(**arguments), arguments["cache"], arguments["logits"]


def returns_an_updated_copy(cache, **rest):
    return returns_what_it_updates_too(cache=cache.clone(), **rest)


def adds_to_the_ids(ids, **rest):
    run(ids=(own := torch.empty_like(ids)), **rest)
    ids += own


def returns_too_few(**arguments):
    return returns_a_tuple(**arguments)[0]


def returns_int64(**arguments):
    ids, *rest = returns_a_tuple(**arguments)
    return ids.long(), *rest


def one_id_off_by_one(**arguments):
    run(**arguments)
    arguments["ids"][-1] += 1


def int8_off_by_three(**arguments):
    run(**arguments)
    arguments["int8"][0, 0] += 3


def skipping(name):
    def kernel(**arguments):
        run(**arguments | {name: (own := arguments[name].clone())})
        arguments[name][1:] = own[1:]

    return kernel


skips_an_id, skips_an_fp8_row, skips_an_int8_row = map(skipping, ("ids", "fp8", "int8"))


def updates_a_copy(cache, **rest):
    run(cache=cache.clone(), **rest)


def drops_one_token(cache, slots, **rest):
    """One row of the whole cache is far less than the tenth that the gate forgives."""
    old = cache[slots[:1]]
    run(cache=cache, slots=slots, **rest)
    cache[slots[:1]] = old


def clobbers_other_slots(cache, slots, **rest):
    run(cache=cache, slots=slots, **rest)
    cache[(slots + 1) % (len(cache) - 1)] = torch.zeros_like(cache[slots])


def masks_with_a_large_number(logits, **rest):
    run(logits=logits, **rest)
    logits.clamp_(min=-1e30)


def masks_too_much(logits, **rest):
    run(logits=logits, **rest)
    logits[0] = -torch.inf


def ignores_the_gain(gain, **rest):
    run(gain=2.0, **rest)


def leaves_its_workspace_dirty(counter, **rest):
    run(counter=counter, **rest)
    counter += 1


def overruns_its_workspace(counter, **rest):
    run(counter=counter, **rest)
    counter.as_strided((1,), (1,), counter.storage_offset() + 1).zero_()


def changes_a_plain_input(x, **rest):
    run(x=x, **rest)
    x[0, 0] += 1
