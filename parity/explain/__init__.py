"""Finding the cause of a failure. Start at `explainer`, which lists every detector."""
