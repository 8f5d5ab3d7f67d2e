"""`parity explain`: finding the run to explain, and what may be run again for it. Start at `entry`."""
