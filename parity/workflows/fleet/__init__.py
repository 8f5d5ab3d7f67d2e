"""Running jobs side by side: in processes here, or on a Ray cluster."""
