"""The `allrail` command."""

import signal
import sys

from allrail import _native


def main() -> None:
    # Python's handler would defer Ctrl-C until the native call returns.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main([sys.executable, "-P", "-m", "allrail"], sys.argv[1:]))


if __name__ == "__main__":
    main()
