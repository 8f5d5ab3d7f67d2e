import torch


def run(merged, merged_lse, prefix, prefix_lse, suffix, suffix_lse):
    torch.logaddexp(prefix_lse, suffix_lse, out=merged_lse)
    torch.lerp(prefix, suffix, (suffix_lse - prefix_lse).sigmoid().T[..., None].half(), out=merged)
