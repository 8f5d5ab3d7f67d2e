"""The built-in prompts, which are chosen for each model."""
