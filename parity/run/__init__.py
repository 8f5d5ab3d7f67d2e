"""Running targets: plan, measure, judge and record. Start reading at `pipeline`."""
