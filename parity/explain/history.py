from parity.explain.evidence.last_pass import difference_text

__all__ = ["difference_text"]
