"""Track whether greedy decoding still gives the committed golden token IDs."""

__version__ = "0.1.0"
