"""The key that names a protected value in receipts and revisions."""

from typing import Self


class Key(str):
    """A key is its own stored text: `kind`, `kind:row`, `kind:row/name` or `anchor:row/target/platform`."""

    __slots__ = ()

    @classmethod
    def of(cls, kind: str, *names: str) -> Self:
        """Return a key such as `Key.of("anchor", row, target, platform)`."""
        return cls(f"{kind}:{'/'.join(names)}" if names else kind)

    @property
    def kind(self) -> str:
        return self.partition(":")[0]

    @property
    def name(self) -> str:
        """Everything after the kind, such as `row/target`."""
        return self.partition(":")[2]

    @property
    def row(self) -> str:
        """The row that the value belongs to. It is empty for a value of the whole workspace, such as the signers."""
        return self._names[0]

    @property
    def target(self) -> str:
        """The target that the value belongs to. It is empty for a value that all of a row's targets share."""
        return self._names[1] if self.kind in ("target", "anchor", "quantized") else ""

    @property
    def platform(self) -> str:
        """An anchor's platform. It is empty for any other value."""
        return self.rpartition("/")[2] if self.kind == "anchor" else ""

    @property
    def is_golden(self) -> bool:
        return self.kind in ("oracle", "anchor", "quantized")

    def is_of(self, kind: str, row: str) -> bool:
        """Return whether this names one of a row's values of a kind, such as the prompts of one of its cases."""
        return self.kind == kind and self.row == row

    def applies_on(self, platform: str) -> bool:
        """Return whether a run on this platform uses the value. Only another platform's anchor is not used."""
        return not self.startswith("anchor:") or self.platform == platform

    def bears_on(self, row: str, target: str) -> bool:
        """Return whether a verdict of this target rests on the value."""
        kind, _, name = self.partition(":")  # `status` asks this of every key for every target
        own_row, _, rest = name.partition("/")
        if kind in ("target", "anchor"):
            return own_row == row and rest.partition("/")[0] in ("", target)
        return own_row == row and kind != "row"

    @property
    def _names(self) -> list[str]:
        return [*self.name.split("/"), ""]


SIGNERS_KEY, POLICY_KEY = Key("signers"), Key("policy")
