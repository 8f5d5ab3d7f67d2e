"""What a run must say or refuse because of the way in which its oracle was captured."""

from parity.errors import BadInput
from parity.store.records.golden import Golden
from parity.store.records.labels import Label
from parity.store.records.row import Target


def origin_labels(golden: Golden) -> list[str]:
    labels = [Label.INCOMPLETE_ORACLE.text(", ".join(golden.lacks))] if golden.lacks else []
    if golden.origin == "trusted":
        made_with = (str(golden.made_with.get(key)) for key in ("target", "engine", "dtype"))
        return [Label.TRUSTED_ORACLE.text(*made_with), *labels]
    return labels if golden.origin == "captured" else [Label.GOLDEN_ORIGIN.text(golden.origin), *labels]


def check_dtype(golden: Golden, target: Target) -> None:
    """Refuse a target that rounds otherwise than the trusted one, since it would fail for that alone."""
    dtype = golden.made_with.get("dtype")
    has_limits = target.dtype in (dtype, *golden.noise) or target.limits.drift or target.limits.gap
    if golden.origin == "trusted" and not has_limits:
        raise BadInput(
            f"this row's oracle comes from a target in {dtype}, so it has no limits for {target.dtype}. "
            f'Run the target in {dtype}, or give it `gate = "calibrated"` and limits of its own.'
        )
