"""`python -m bench [NAME...]`, which is `fastfusion bench`, and `python -m bench qualify`."""

import signal
import sys
import time

if __name__ == "__main__":
    started = time.monotonic()  # before torch loads, because that counts against --minutes
    if sys.argv[1:2] == ["qualify"]:
        from fastfusion.bench.qualify.command import main as qualify

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        sys.exit(qualify(sys.argv[2:], started))
    from fastfusion.cli import main

    main(["bench", *sys.argv[1:]])
