"""The ways to run a model. Each produces a trace and holds no verdict."""
