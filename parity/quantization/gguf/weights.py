"""A GGUF file as quantized weights."""

from collections.abc import Iterator
from pathlib import Path

from parity.errors import BadInput
from parity.quantization.base import DequantizedTensor, QuantizedWeights
from parity.quantization.checkpoint import Checkpoint
from parity.quantization.gguf.file import GgufFile
from parity.quantization.gguf.layout import KNOWN_ARCHITECTURES, TensorSource, restored, sources
from parity.quantization.gguf.metadata import ROPE_TENSORS, metadata_differences
from parity.quantization.gguf.types import allowed_error, input_rounding
from parity.schema.judgement import Problem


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

    @property
    def unknown_layout(self) -> str | None:
        if (architecture := self._file.architecture) in KNOWN_ARCHITECTURES:
            return None
        return f"parity does not know how llama.cpp's converter rearranges the architecture '{architecture}'"

    def tensors(self, original: Checkpoint | None) -> Iterator[DequantizedTensor]:
        if original is None:
            raise BadInput(f"{self.path} cannot be a pin. Pin its original, and name it in a target's `quantized`.")
        file, config = self._file, original.config.get_text_config()
        places = sources(file, original)
        # A tensor that the pin lacks keeps a name of its own, so that the comparison reports it.
        for name in sorted(file.tensors.keys() - {each.name for each in places.values()} - {*ROPE_TENSORS}):
            places[_head_name(original) if name == "output.weight" else name] = TensorSource(name)
        has_importance_matrix = file.value("quantize.imatrix.file") is not None
        for name, (own, expert) in places.items():
            kind = file.type_of(own)
            yield DequantizedTensor(
                name,
                restored(file.architecture, name, file.read(own, expert), config),
                kind,
                allowed_error(kind, has_importance_matrix=has_importance_matrix),
                input_rounding(kind),
            )

    def differences(self, original: Checkpoint) -> list[Problem]:
        return metadata_differences(self._file, original)


def _head_name(original: Checkpoint) -> str:
    """Return the name that the output head would have in a checkpoint that ties it to the embedding."""
    is_nested = any(name.startswith("language_model.") for name in original.files)
    return "language_model.lm_head.weight" if is_nested else "lm_head.weight"
