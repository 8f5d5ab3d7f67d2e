"""Laying short sequences end to end in rows, so that one pass over the weights serves them all with little padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parity.reference.hf.steppers import why_no_graph


@torch.no_grad()
def can_pack(model: Any) -> bool:
    """Return whether a sequence gives the same logits behind another one in its row as it does alone."""
    if why_no_graph(model):  # the mask below would take the place of a window, and a recurrent state ignores it
        return False
    ids = torch.arange(6, device=model.device)[None]
    alone = model(input_ids=ids[:, 3:], use_cache=False).logits
    try:
        packed = model(input_ids=ids, use_cache=False, **packed_inputs(model, [[3, 3]], 6)).logits[:, 3:]
    except (ValueError, TypeError, RuntimeError):  # ALiBi is worked out from a mask with two axes
        return False
    return torch.allclose(packed, alone, rtol=0, atol=1e-4 * float(alone.abs().max()))


def pack(lengths: Sequence[int]) -> list[list[int]]:
    """Return the indices of the sequences in each row, for the width that leaves the least padding."""

    def first_fit(width: int) -> list[list[int]]:
        rows: list[list[int]] = []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            if (row := next((row for row in rows if filled(row) + lengths[index] <= width), None)) is None:
                rows.append(row := [])
            row.append(index)
        return rows

    def filled(row: list[int]) -> int:
        return sum(lengths[index] for index in row)

    tried = map(first_fit, range(max(lengths), 2 * max(lengths) + 1))
    return min(tried, key=lambda rows: len(rows) * max(map(filled, rows)))


def packed_inputs(model: Any, rows: list[list[int]], width: int) -> dict[str, Tensor]:
    """Return the positions and the mask for rows with sequences of these lengths. Each padding token stands alone."""
    counted = [[at for length in row for at in range(length)] + [0] * (width - sum(row)) for row in rows]
    positions, columns = torch.tensor(counted, device=model.device), torch.arange(width, device=model.device)
    distance = columns[:, None] - columns
    is_hidden = (distance < 0) | (distance > positions[:, :, None])
    mask = torch.zeros_like(is_hidden, dtype=model.dtype).masked_fill(is_hidden, torch.finfo(model.dtype).min)
    return {"position_ids": positions, "attention_mask": mask[:, None]}
