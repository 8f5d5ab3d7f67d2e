"""A frozen corpus of traces from right and wrong engines, and what the judge makes of it."""
