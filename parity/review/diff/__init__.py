"""What differs between two sets of protected values, down to the tokens of a golden."""
