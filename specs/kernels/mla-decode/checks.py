"""Every sequence of the contract fills its last page, and its scores are small."""

import torch


def with_unused(values, cache, page_table, lengths):
    """Put `values` in every slot that no sequence may read."""
    slots = page_table.long()[..., None] * cache.shape[1] + torch.arange(cache.shape[1])
    slots = slots.flatten(1)
    live = slots[torch.arange(slots.shape[1]) < lengths[:, None]]
    values.flatten(0, 1)[live] = cache.flatten(0, 1)[live]
    return {"cache": values, "page_table": page_table, "lengths": lengths}


def stale(cache):
    """Values so large that one leaked slot in a thousand is far over the limit."""
    return torch.randn_like(cache) * 1024


def cut_short(q, lengths):
    """Each sequence ends at another place inside a page."""
    return (lengths - 7 - 37 * torch.arange(len(q))).clamp(min=q.shape[1]).int()


def reversed_pages(q, cache, page_table, lengths):
    """Here the pages are reversed and the last is half full, so it may ignore their order or the lengths."""
    return {"page_table": page_table.flip(1), "lengths": lengths - cache.shape[1] // 2}


def moved_pages(q, cache, page_table, lengths):
    """Here pages change hands between sequences, so it may assume where a sequence's pages lie."""
    moved = page_table.flatten().roll(1).view_as(page_table).clone()
    unused = torch.ones(len(cache), dtype=torch.bool).index_fill_(0, page_table.flatten().long(), False)
    moved[:, 0] = unused.nonzero()[: len(moved), 0]
    return with_unused(stale(cache), cache, moved, lengths)


def partial_lengths(q, cache, page_table, lengths):
    """Here sequences end inside a page and large stale values follow, so it may give those slots some weight."""
    return with_unused(stale(cache), cache, page_table, cut_short(q, lengths))


def shortest_lengths(q, cache, page_table, lengths):
    """Here the first query sees a single key, so it may merge empty splits or read past the length."""
    return with_unused(stale(cache), cache, page_table, torch.full_like(lengths, q.shape[1]))


def large_scores(q, cache, page_table, lengths):
    """Here the scores are large, so its softmax may not take off the largest one before exp."""
    return {"q": q * 64}


def nan_in_unused_slots(q, cache, page_table, lengths):
    """Here unused cache slots hold NaN, so it may load them and multiply them by a weight of zero. That is safe only
    in a cache that never holds NaN or infinity."""
    return with_unused(torch.full_like(cache, torch.nan), cache, page_table, cut_short(q, lengths))


DRAWS = [reversed_pages, moved_pages, partial_lengths, shortest_lengths, large_scores, nan_in_unused_slots]
