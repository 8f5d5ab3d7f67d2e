"""A copy of the working tree, for a node that does not share its file system."""

import io
import zipfile

from parity.workspace.root import Workspace
from parity.workspace.rows import row_names, row_path

LIMIT = 256 << 20


def bundle(workspace: Workspace) -> tuple[bytes, str]:
    """Return a zip of the files that git does not ignore (empty if too large), and the workspace's folder in it."""
    if repository := workspace.repository:
        top, prefix = repository.top, repository.prefix
        names = repository.fields("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    else:
        top, prefix = workspace.root, ""
        names = [*map(row_path, row_names(workspace)), *workspace.list("goldens"), *workspace.list("specs")]
    files = sorted({name for name in names if (top / name).is_file()})
    if sum((top / name).stat().st_size for name in files) > LIMIT:
        return b"", prefix
    with zipfile.ZipFile(
        packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        for name in files:
            archive.write(top / name, name)
    return packed.getvalue(), prefix
