"""A GGUF file as quantized weights."""

import math
from collections.abc import Iterator
from pathlib import Path

from parity.errors import BadInput
from parity.reference.quantization.base import DequantizedTensor, QuantizedWeights
from parity.reference.quantization.checkpoint import Checkpoint
from parity.reference.quantization.dequantize import HEADS
from parity.reference.quantization.fidelity import fault_of
from parity.reference.quantization.formats.settings import folder_settings
from parity.reference.quantization.gguf.file import OTHER_MODALITIES, GgufFile
from parity.reference.quantization.gguf.layout import KNOWN_ARCHITECTURES, restored
from parity.reference.quantization.gguf.metadata import ROPE_TENSORS, metadata_differences
from parity.reference.quantization.gguf.names import TensorSource, is_standard, sources
from parity.reference.quantization.gguf.types import allowed_error, input_rounding
from parity.store.records.judgement import Problem

_QUICK = 1e8
"""A tensor with fewer values is dequantized and compared within seconds."""


class GgufWeights(QuantizedWeights):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = GgufFile(path)

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"

    @property
    def method(self) -> str:
        import gguf

        names = {int(kind): kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
        return f"GGUF {names.get(self._file.value('general.file_type'), '')}".rstrip()

    def unknown_layout(self, original: Checkpoint) -> str | None:
        file = self._file
        if file.architecture not in KNOWN_ARCHITECTURES:
            return f"parity does not know how llama.cpp's converter rearranges the architecture '{file.architecture}'"
        if file.has_other_modalities and file.architecture != "gemma3":
            return f"parity does not know how Ollama's converter rearranges the architecture '{file.architecture}'"
        foreign = [name for name in self._left_over(sources(file, original)) if not is_standard(file, name)]
        return f"parity does not know what the tensor {foreign[0]} is for" if foreign else None

    def check_headers(self, original: Checkpoint) -> None:
        for kind in {self._file.type_of(name) for name in self._file.tensors}:
            allowed_error(kind, has_importance_matrix=False)
        places = sources(self._file, original)
        if not self.unknown_layout(original):
            return
        faults = [problem.message for problem in self.differences(original)]
        if not folder_settings(original.folder):  # a quantized pin's tensors get their names when it is dequantized
            needed = [name for name in original.files if original.is_computed_with(name) and not name.endswith(HEADS)]
            faults += [f"{name} is missing" for name in needed if name not in places]
            spare = [name for name in self._left_over(places) if name != "output.weight"]
            faults += [f"{name} is not among the pin's tensors" for name in spare]
            faults = faults or self._faults_of_first_layer(original, places)
        self.refuse_if_in_doubt(original, faults)

    def _faults_of_first_layer(self, original: Checkpoint, places: dict[str, TensorSource]) -> list[str]:
        """No header shows that a converter has reordered or shifted values, and one layer is quick to compare."""
        sample = {
            name: place
            for name, place in places.items()
            if place.parts[0].startswith("blk.0.") and not place.expert and math.prod(original.shape(name)) < _QUICK
        }
        return list(filter(None, (fault_of(each, original) for each in self._read(original, sample))))

    def tensors(self, original: Checkpoint | None) -> Iterator[DequantizedTensor]:
        if original is None:
            raise BadInput(f"{self.path} cannot be a pin. Pin its original, and name it in a target's `quantized`.")
        places = sources(self._file, original)
        # A tensor that the pin lacks keeps a name of its own, so that the comparison reports it.
        for name in self._left_over(places):
            places[_head_name(original) if name == "output.weight" else name] = TensorSource((name,))
        return self._read(original, places)

    def _read(self, original: Checkpoint, places: dict[str, TensorSource]) -> Iterator[DequantizedTensor]:
        file = self._file
        has_importance_matrix = file.value("quantize.imatrix.file") is not None
        for name, (owns, expert, rows) in places.items():
            kinds = [file.type_of(own) for own in owns]
            errors = {kind: allowed_error(kind, has_importance_matrix=has_importance_matrix) for kind in kinds}
            coarsest = max(kinds, key=errors.__getitem__)
            parts = [file.read(own, expert)[rows] for own in owns]
            values = restored(file.architecture, name, parts, original) if name in original.files else parts[0]
            yield DequantizedTensor(name, values, coarsest, errors[coarsest], input_rounding(coarsest))

    def _left_over(self, places: dict[str, TensorSource]) -> list[str]:
        """Return the file's tensors that the text path may read, and that are none of the pin's."""
        file = self._file
        used = {own for each in places.values() for own in each.parts} | set(ROPE_TENSORS)
        drafts = (f"blk.{layer}." for layer in range(file.layer_count, file.constant("block_count", 0)))
        unread = (*OTHER_MODALITIES, *drafts)
        return sorted(name for name in file.tensors.keys() - used if not name.startswith(unread))

    def differences(self, original: Checkpoint) -> list[Problem]:
        return metadata_differences(self._file, original)


def _head_name(original: Checkpoint) -> str:
    """Return the name that the output head would have in a checkpoint that ties it to the embedding."""
    is_nested = any(name.startswith("language_model.") for name in original.files)
    return "language_model.lm_head.weight" if is_nested else "lm_head.weight"
