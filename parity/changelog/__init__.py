"""Checking a performance changelog against the configs that it describes. Start at `check.ChangelogCheck`."""
