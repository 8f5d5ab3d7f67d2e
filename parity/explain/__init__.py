"""Names the likely cause of a failure, with evidence. It never changes a verdict."""
