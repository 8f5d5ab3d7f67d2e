"""A stand-in for what torch says of a card."""

from types import SimpleNamespace

import torch


def pretend_gpu(monkeypatch, *, hip=None, cuda=None, available=True):
    card = SimpleNamespace(
        name="Card",
        gcnArchName="gfx950:sramecc+:xnack-",
        major=9,
        minor=0,
        total_memory=1 << 30,
        multi_processor_count=256,
    )
    card.multi_processor_count = 256
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
