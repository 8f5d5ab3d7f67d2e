"""AITER's routing kernel. It has tiles only for AMD's cards, so any other card gets those of gfx950."""

import tasks.triton2flydsl.aiter.moe_routing_sigmoid_top1.moe_routing_sigmoid_top1 as upstream

if not str(upstream.get_arch()).startswith("gfx"):
    upstream.get_arch = lambda: "gfx950"


def run(ids, weights, x, w):
    return upstream.routing_sigmoid_top1(x, w, 1)
