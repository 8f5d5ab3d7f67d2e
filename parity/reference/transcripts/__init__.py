"""The reference along transcripts: their prompts by the model's own template, and one pass over prompt and reply."""
