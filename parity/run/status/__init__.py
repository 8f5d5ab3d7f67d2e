"""Where each row and target stands, what to do next, and what this machine can run."""
