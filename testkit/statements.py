"""The faults of `planted` that a pass says it would have caught."""


def planted_as_stated(judgement, config, blocks):
    """Yield each stated fault at its stated size, too high and too low. `blocks` are (layer, kind) pairs."""
    for caught in judgement.would_catch:
        if caught.size is None:
            continue
        for factor in (1 + caught.size, 1 - caught.size)[: 2 if caught.size < 1 else 1]:
            yield from {
                "rope-theta": [f"theta:{factor:.8g}"],
                "block": [f"block:{layer}:{kind}:{factor:.8g}" for layer, kind in blocks],
                "attention-scale": [f"scores:{factor:.8g}"],
                "logit-scale": [f"logits:{factor:.8g}"],
                "norm-epsilon": [f"epsilon:{factor * config['rms_norm_eps']:.8g}"],
            }[caught.fault]
