"""Finding the cause of a failure. Start at entry.py. explainer.py weighs what the three subpackages find."""
