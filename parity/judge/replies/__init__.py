"""Judging replies, greedy or sampled, by the reference's distribution at each of their tokens."""
