import sys

from parity.errors import CANNOT_RUN
from parity.host.python import why_python_is_too_old

if reason := why_python_is_too_old():
    print(reason, file=sys.stderr)
    sys.exit(CANNOT_RUN)

from parity.cli import main

main()
