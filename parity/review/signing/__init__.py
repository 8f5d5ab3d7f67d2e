"""SSH signatures, and whose signatures count."""
