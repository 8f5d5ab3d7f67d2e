"""What the events mean, and which changes they allow. Nothing here writes an event. Start with `rules.py`."""
