"""Every sequence of the contract fills its last page, and its scores are small."""

import torch


def poisoned(cache, page_table, lengths):
    """NaN in every slot that no sequence may read, since even a weight of zero does not cancel it."""
    slots = page_table.long()[..., None] * cache.shape[1] + torch.arange(cache.shape[1])
    slots = slots.flatten(1)
    live = slots[torch.arange(slots.shape[1]) < lengths[:, None]]
    kept = torch.full_like(cache, torch.nan)
    kept.flatten(0, 1)[live] = cache.flatten(0, 1)[live]
    return {"cache": kept, "page_table": page_table, "lengths": lengths}


def reversed_pages(q, cache, page_table, lengths):
    """The order of full pages is invisible to a single query, so the last page is cut short too."""
    return {"page_table": page_table.flip(1), "lengths": lengths - cache.shape[1] // 2}


def moved_pages(q, cache, page_table, lengths):
    """Pages change hands between sequences, and some come from the unused half."""
    moved = page_table.flatten().roll(1).view_as(page_table).clone()
    unused = torch.ones(len(cache), dtype=torch.bool).index_fill_(0, page_table.flatten().long(), False)
    moved[:, 0] = unused.nonzero()[: len(moved), 0]
    return poisoned(cache, moved, lengths)


def partial_lengths(q, cache, page_table, lengths):
    """Each sequence ends at another place inside a page."""
    return poisoned(cache, page_table, (lengths - 7 - 37 * torch.arange(len(q))).clamp(min=q.shape[1]).int())


def shortest_lengths(q, cache, page_table, lengths):
    """The first query sees a single key, so most splits are empty."""
    return poisoned(cache, page_table, torch.full_like(lengths, q.shape[1]))


def large_scores(q, cache, page_table, lengths):
    """exp overflows unless the largest score is taken off first."""
    return {"q": q * 64}


DRAWS = [reversed_pages, moved_pages, partial_lengths, shortest_lengths, large_scores]
