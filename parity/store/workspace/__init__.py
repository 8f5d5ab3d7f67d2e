"""Finds, reads and writes rows, suites and goldens, and resolves pins."""
