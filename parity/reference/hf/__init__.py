"""The in-process engine on Hugging Face transformers. The reference model is built on it."""
