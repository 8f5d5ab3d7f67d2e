import signal
import sys

from parity.errors import CANNOT_RUN
from parity.store.host.python import why_python_is_too_old

if reason := why_python_is_too_old():
    print(reason, file=sys.stderr)
    sys.exit(CANNOT_RUN)

# There is nothing to clean up yet, so Ctrl-C may end the process without a traceback.
if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.SIG_DFL)

from parity.cli import main

if __name__ == "__main__":
    main()
