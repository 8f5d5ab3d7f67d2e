"""The one path from transcripts to a verdict, and `parity audit`, which feeds it from files."""
