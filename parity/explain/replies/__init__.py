"""Naming the cause of replies that the model would not have written, and showing it in a script."""
