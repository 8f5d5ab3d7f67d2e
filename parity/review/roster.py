"""Aliases of names that have moved."""

from parity.review.actions.signers import add_signer, recover, retire_signer

__all__ = ["add_signer", "recover", "retire_signer"]
