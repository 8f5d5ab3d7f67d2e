"""The in-process engine on transformers, which is also the reference that captures oracles."""
