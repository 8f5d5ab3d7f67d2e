import torch


def run(ids, fp8, int8, x, gain, cache, slots, logits, counter):
    # Like a semaphore, the workspace must be zero at the start of a call, and is zero again at its end.
    ids.copy_(x.argmax(1) + 1000 + counter)
    counter += 1
    fp8.copy_(x * gain)
    int8.copy_(x * 16)
    cache[slots] = (cache[slots] / 64 + x).bfloat16()
    logits.masked_fill_(x < 0, -torch.inf)
    counter.zero_()
