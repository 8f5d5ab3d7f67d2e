"""Whether a run shows that its patch took part in producing the tokens."""

from parity.kernels.patches.files import kernel_row_of
from parity.schema.labels import Label
from parity.schema.receipt import Identity
from parity.schema.row import Target


def why_unproven(target: Target, ran: Identity) -> str | None:
    """Return why a run of this target cannot be a pass, however well its tokens match."""
    if not (name := target.patch_function):
        return None
    if not (patch := ran.patch):
        return f"nothing shows that the patch {name} was applied"
    if row := kernel_row_of(target):
        if not patch.kernel_calls:
            return f"the patched model never called the candidate of {row}"
    elif not (patch.called or patch.uncalled):
        return f"the patch {name} changed none of the code that the model runs"
    if patch.uncalled:
        return f"the model never called {'; '.join(patch.uncalled[:3])}, which the patch put in place"
    if patch.emulated:
        return "Triton's interpreter emulated the kernel on the CPU. Only a run on a GPU can pass"
    if row and not patch.kernel_matters:
        return f"the model gives the same output without the candidate of {row}, so its result is not used"
    return None


def patch_labels(target: Target, ran: Identity) -> list[str]:
    if not (name := target.patch_function) or not (patch := ran.patch):
        return []
    labels = [Label.PATCHED.text(name)]
    if row := kernel_row_of(target):
        labels.append(Label.KERNEL_CALLS.text(f"{patch.kernel_calls:,}", row))
    return labels + [Label.EMULATED.text()] * patch.emulated
