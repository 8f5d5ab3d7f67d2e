"""Each part is weighted by its share of the softmax's sum, whose logarithm is its `lse`."""

import torch


def inputs(tokens, heads, width):
    (prefix, suffix), (prefix_lse, suffix_lse) = (
        torch.randn(2, tokens, heads, width).half(),
        torch.randn(2, heads, tokens),
    )
    return {"prefix": prefix, "prefix_lse": prefix_lse, "suffix": suffix, "suffix_lse": suffix_lse}


def output_shape(tokens, heads, width):
    return {"merged": (tokens, heads, width), "merged_lse": (heads, tokens)}


def reference(prefix, prefix_lse, suffix, suffix_lse):
    total = torch.logaddexp(prefix_lse, suffix_lse)
    first, second = ((lse - total).exp().T[..., None] for lse in (prefix_lse, suffix_lse))
    return {"merged": first * prefix + second * suffix, "merged_lse": total}
