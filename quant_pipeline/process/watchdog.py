"""Run a command, and end all its descendants when it exits or when stdin closes.

The pipeline holds the other end of stdin, so the kernel closes it even after `kill -9`.
"""

import contextlib
import ctypes
import signal
import subprocess
import sys
import threading

import psutil

# `docker run` passes SIGTERM on to its container, but can't pass SIGKILL on.
GRACE_SECONDS = 15
PR_SET_CHILD_SUBREAPER = 36


def end_descendants() -> None:
    ending = signal.SIGTERM
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(ending)
        _, alive = psutil.wait_procs(processes, timeout=GRACE_SECONDS)
        if ending == signal.SIGKILL and len(alive) == len(processes):
            return  # The rest are stuck in a driver or belong to another user.
        ending = signal.SIGKILL


def main() -> int:
    if sys.platform == "linux":
        # Workers that outlive their parent, or leave its group, become our children.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)

    def wait_for_stdin() -> None:
        with open(0, "rb", buffering=0, closefd=False) as stdin:
            stdin.read()
        stop.set()

    threading.Thread(target=wait_for_stdin, daemon=True).start()
    while (status := command.poll()) is None and not stop.wait(0.1):
        pass
    end_descendants()
    if status is None:  # The command was stopped, which must not look like success.
        return 128 + signal.SIGTERM
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main())
