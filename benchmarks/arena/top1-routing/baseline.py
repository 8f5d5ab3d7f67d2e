import torch


def run(ids, weights, x, w):
    # In float16, large scores would overflow and tie.
    scores = torch.mm(x, w, out_dtype=torch.float32) if x.is_cuda else x.float() @ w.float()
    best, where = scores.max(1, keepdim=True)
    return where.int(), best.sigmoid()
