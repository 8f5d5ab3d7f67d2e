"""Where a job runs: in this process, in another one, in a container or on a Ray cluster."""
