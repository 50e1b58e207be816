import io
import sys
from typing import NamedTuple

import pytest

from plait.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def refused(self, cause):
        return self.status in (1, 2) and not self.out and self.err.count("\n") == 1 and cause in self.err


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `plait` in this process."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        return Outcome(main(list(map(str, arguments))), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def llama(tiny):
    return tiny("llama").gguf
