"""The settings with which a token is drawn from a model's logits."""

from typing import Annotated, Any, Literal, Self

from msgspec import Meta, structs

from parity.store.records.codec import Record

Share = Annotated[float, Meta(ge=0, le=1)]
SamplerKey = Literal["temperature", "top_k", "top_p", "min_p", "repetition_penalty"]
"""The settings that a user may declare for a server."""
_NEUTRAL = {"top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class Sampler(Record):
    """A setting that is None is not named."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: int | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-100, le=100)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-100, le=100)] | None = None
    repeat_last_n: int | None = None
    """How many of the last tokens the penalties look at, as in llama.cpp."""
    temperature_last: bool | None = None
    """Whether the cut-offs come before the temperature, as in llama.cpp."""

    def but(self, **changes: Any) -> Self:
        return structs.replace(self, **changes)

    def over(self, defaults: "Sampler") -> "Sampler":
        """Return these settings, with `defaults` for those that are not named."""
        return defaults.but(**{name: value for name, value in structs.asdict(self).items() if value is not None})

    @property
    def cut_offs(self) -> dict[str, float]:
        return self._in_force("top_k", "top_p", "min_p")

    @property
    def penalties(self) -> dict[str, float]:
        return self._in_force("repetition_penalty", "presence_penalty", "frequency_penalty")

    def _in_force(self, *names: str) -> dict[str, float]:
        named = {name: value for name in names if (value := getattr(self, name)) is not None}
        return {name: value for name, value in named.items() if value != _NEUTRAL.get(name, min(value, 0))}

    def __str__(self) -> str:
        settings = {"temperature": self.temperature, **self.cut_offs, **self.penalties}
        return ", ".join(f"{name}={value:g}" for name, value in settings.items() if value is not None)
