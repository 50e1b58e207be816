"""Clearing up after a private Ray, whose agents would otherwise outlive it by a minute, and whose logs for ever.

A small process does it once its stdin closes, so that it happens even if the server is killed.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


class Sweeper:
    """`folder` is a new one that only this user can read."""

    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="plait-")
        command = [sys.executable, "-P", __file__, self.folder]
        # In a session of its own, Ctrl-C does not reach it.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)
        self._known = set(psutil.Process().children(recursive=True))

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Descendants that have started since the sweeper did, by the block's start or by its end, are to be ended."""
        self._note()
        try:
            yield
        finally:
            self._note()

    def _note(self) -> None:
        new = set(psutil.Process().children(recursive=True)) - self._known
        self._known |= new
        with suppress(BrokenPipeError):
            print(*(process.pid for process in new), file=self._process.stdin, flush=True)

    def close(self) -> None:
        self._process.communicate()


def _sweep(folder: str) -> None:
    # Each of these remembers when its process began, so a number that is used again is safe.
    processes = []
    for pid in (word for line in sys.stdin for word in line.split()):
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _sweep(sys.argv[1])
