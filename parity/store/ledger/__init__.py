"""Receipts and their SQLite index."""
