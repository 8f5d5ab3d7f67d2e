"""Images as the model sees them: its own processor, the ways in which engines differ from it, and drawn images."""
