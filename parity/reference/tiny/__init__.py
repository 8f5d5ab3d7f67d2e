"""Making a small model with seeded weights from the config of a large one."""
