"""The labels that a receipt carries: what a reader must know before trusting its verdict."""

import re
from enum import Enum


class Label(Enum):
    """A receipt stores each label as its text. `{}` stands for a value that `Label.text` fills in."""

    SYNTHETIC_WEIGHTS = "synthetic weights"
    REPORTED = "reported, not reproduced here"
    GOLDEN_ORIGIN = "{} golden"
    TRUSTED_ORACLE = "oracle from the trusted target {} ({}, {}), not from the float32 reference"
    INCOMPLETE_ORACLE = "the oracle lacks {}"
    EDGES_NOT_REACHED = "no prompt reaches {}"
    IMAGES_LEFT_OUT = "the images in the prompts are left out: only a server's stage `images` judges them"
    IDS_ONLY = "IDs only"
    WEIGHTS_UNVERIFIED = "weights unverified"
    DEVICE_UNVERIFIED = "device unverified"
    NO_ANCHOR = "no anchor for {}: judged against the oracle alone"
    UNCOMMITTED = "the built-in cases ran against a reference computed for this run, which is not committed"
    NO_BUILT_IN = "the built-in cases did not run: {}"
    PATCHED = "patched by {}"
    KERNEL_CALLS = "{} calls of the candidate of {}"
    EMULATED = "emulated by Triton's interpreter"
    TRIAL = "trial: it neither passes nor fails the row"
    SOME_CASES = "only some cases ran, so a pass does not count for the target"
    IMAGE = "image {}, {}"
    OUTSIDE_IMAGE = "diagnostic: a pass counts only in image {} (see --runtime and PARITY_IMAGE)"
    TRACE = "trace in {}"
    NO_TRACE = "{} left no trace{}"
    PROFILER_FAILED = "the profiler {}"

    def text(self, *values: str) -> str:
        return self.value.format(*values)

    @classmethod
    def of(cls, text: str) -> "Label | None":
        """Return the kind of a stored label, or None for one that the judge or a kind of row has worded itself."""
        return next((label for label in cls if re.fullmatch(_PATTERNS[label], text, re.DOTALL)), None)


_PATTERNS = {label: ".*".join(map(re.escape, label.value.split("{}"))) for label in Label} | {
    Label.GOLDEN_ORIGIN: r"\w+ golden"
}

PLACEMENT_LABELS = (Label.IMAGE, Label.OUTSIDE_IMAGE, Label.TRACE, Label.NO_TRACE, Label.PROFILER_FAILED)
"""The labels that say where a job ran, and not what it showed."""
