from parity.explain.entry import ExplainOptions, explain

__all__ = ["ExplainOptions", "explain"]
