"""Where a job starts in a container. It checks the image's Python first, so it imports only the standard library."""

import sys
from importlib.util import find_spec
from pathlib import Path

from parity.errors import CANNOT_RUN
from parity.store.host.python import why_python_is_too_old

PACKAGES = ("filelock", "msgspec", "numpy", "psutil", "safetensors")
"""What every job needs. An engine may need more, and says so itself."""


def why_image_cannot_run() -> str:
    if too_old := why_python_is_too_old():
        return f"{too_old} Use an image with a later python3."
    if missing := [name for name in PACKAGES if not find_spec(name)]:
        return f"the image's python3 lacks {', '.join(missing)}. Build an image with `pip install {' '.join(missing)}`."
    return ""


def main() -> None:
    """The arguments are the job's request, and the folder for its answer."""
    if reason := why_image_cannot_run():
        Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
        Path(sys.argv[2], "receipt.json").unlink(missing_ok=True)
        Path(sys.argv[2], "did-not-start.txt").write_text(reason)
        print(reason, file=sys.stderr)
        sys.exit(CANNOT_RUN)
    from parity.run.executors import worker

    worker.main()
