"""The noise along replies to images: that of the vision tower's dtype, and that of another library's resizing."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from parity.judge.constants import LOUDEST
from parity.judge.noise import drift_of
from parity.judge.replies.scored import Rounding
from parity.reference.images.passes import IdsWithImages
from parity.reference.model import Reference
from parity.reference.scoring import Text
from parity.reference.transcripts.passes import LogitTable, gathered, logits_along
from parity.reference.transcripts.prompts import Prompter
from parity.reference.transcripts.rounding import RoundingMeter
from parity.store.records.golden import TOP_K
from parity.store.records.row import Target


class MeterWithImages(RoundingMeter):
    """Keeps the replies to images apart, so that their noise is neither hidden by the text's nor allowed to it."""

    def __init__(self, reference: Reference, target: Target, prompter: Prompter) -> None:
        super().__init__(reference, target)
        # llama.cpp's vision tower rounds its patches and its GELU to float16, whatever the files hold.
        is_coarser = target.dtype == "float32" and target.engine in ("llama-cpp", "ollama")
        self._of_images = RoundingMeter(reference, structs.replace(target, dtype="float16") if is_coarser else target)
        if self._edits and target.dtype != "bfloat16":
            self._of_images.dtype = "float32"  # such an engine rounds coarsely only where it is quantized
        self._prompter = prompter
        self._of_resizing: dict[bytes, float] = {}

    def measure(self, texts: list[Text], tables: list[LogitTable]) -> None:
        with_images = [at for at, (prompt, _) in enumerate(texts) if isinstance(prompt, IdsWithImages)]
        without = [at for at in range(len(texts)) if at not in with_images]
        super().measure([texts[at] for at in without], [tables[at] for at in without])
        self._of_images.measure([texts[at] for at in with_images], [tables[at] for at in with_images])
        for (prompt, ids), table in zip(texts, tables, strict=True):
            if isinstance(prompt, IdsWithImages) and prompt.images.digest not in self._of_resizing:
                self._of_resizing[prompt.images.digest] = self._resizing_noise(prompt, ids, table)

    def _resizing_noise(self, prompt: IdsWithImages, ids: list[int], table: LogitTable) -> float:
        other = self._prompter.processor.by_another_library(prompt)
        if other == prompt:
            return 0
        top_ids = table.top_ids[:, :TOP_K]
        with self._reference.numerics():
            logits = gathered(logits_along(self._reference.model, [(other, ids)], in_parts=False), top_ids)
        return LOUDEST * drift_of((logits - table.logits[:, : top_ids.shape[1]]).std(axis=1, ddof=1))

    def along(self, text: Text, *, is_unsure: bool) -> Rounding:
        if not isinstance(prompt := text[0], IdsWithImages):
            return (super().along if self._sizes else self._of_images.along)(text, is_unsure=is_unsure)
        # One run gives only a rough size, and another library may round even where Pillow changes no pixel.
        usual = drift_of(np.array([each for each in self._of_resizing.values() if each] or [0]))
        of_resizing = max(self._of_resizing.get(prompt.images.digest, 0), usual)
        rounding = self._of_images.along(text, is_unsure=is_unsure)
        return replace(rounding, level=np.hypot(rounding.level, of_resizing))
