"""Names the likely cause of a failure. Never changes a verdict."""
