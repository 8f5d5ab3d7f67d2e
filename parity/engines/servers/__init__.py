"""Engines behind HTTP: what they share, and a module for each wire format."""
