def run(ids, weights, x, w):
    best, where = (x @ w).max(1, keepdim=True)
    return where.int(), best.float().sigmoid()
