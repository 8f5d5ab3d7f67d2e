"""Finding the GPU that torch would use, for kernels and engines alike."""

from dataclasses import dataclass

from parity.errors import CannotRun


@dataclass(frozen=True, slots=True)
class Gpu:
    torch_name: str
    name: str
    architecture: str
    """With AMD's feature flags, as in `gfx950:sramecc+:xnack-`."""
    memory_mib: int
    toolkit: str
    processors: int
    """The number of streaming multiprocessors, or of compute units."""

    @property
    def arch(self) -> str:
        """The architecture without feature flags, as Triton names it."""
        return self.architecture.partition(":")[0]


def find_gpu(backend: str) -> Gpu:
    import torch

    # A ROCm build answers to the name "cuda" too: only the version fields tell the two apart.
    build = "rocm" if torch.version.hip else "cuda" if torch.version.cuda else "cpu"
    if build != backend:
        raise CannotRun(
            f"no {backend} device: torch {torch.__version__} is a {build} build. Install a {backend} build."
        )
    if not torch.cuda.is_available():
        raise CannotRun(f"no {backend} device: torch {torch.__version__} sees no GPU.")
    index = torch.cuda.current_device()
    card = torch.cuda.get_device_properties(index)
    architecture = card.gcnArchName if backend == "rocm" else f"sm_{card.major}{card.minor}"
    toolkit = str(torch.version.hip or torch.version.cuda)
    return Gpu(f"cuda:{index}", card.name, architecture, card.total_memory >> 20, toolkit, card.multi_processor_count)
