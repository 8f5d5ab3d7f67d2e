import torch


def inputs(way):
    return {"x": torch.randn(3, 32), "total": torch.randn(3), "way": way}


def reference(x, total, way):
    return total + x.sum(1)
