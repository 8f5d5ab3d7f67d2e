import torch


def single_keys(starts, **_):
    """Here each sequence has one key, so it may merge what an earlier call left in the workspace."""
    return {"starts": torch.arange(len(starts), dtype=torch.int32)}


def other_scale(scale, **_):
    """Here the scale is not the usual one, so it may ignore that argument."""
    return {"scale": scale / 2}


DRAWS = [single_keys, other_scale]
