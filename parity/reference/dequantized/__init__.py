"""The reference of a quantized target: its weights, its rounding, and its golden."""
