"""Making and changing rows: init, add, pin, the built-in cases, import and proposed goldens."""
