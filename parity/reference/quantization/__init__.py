"""Reading quantized weights, and checking that they are a faithful copy of a pin. Start at `base.py`."""
