def run(x, total, way):
    total += x.sum(1)
