"""The append-only log of events under findings/."""
