"""Kernels' object code in the user's cache folder, with a folder for each of the last few versions of their source."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from pathlib import Path

KEPT_VERSIONS = 8
_DIGEST_BYTES = 32
_VERSION = re.compile("[0-9a-f]{32}")


def _source_digest() -> str:
    """Covers every file that a kernel's code can depend on."""
    package = Path(__file__).parents[2]
    digest = hashlib.sha256()
    for path in sorted(
        [*Path(__file__).parent.rglob("*.py"), package / "quant/layouts.py", package / "graph/state.py"]
    ):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


# Taken as the kernels are imported: files that an upgrade replaces later are not the code that is running.
_SOURCE = _source_digest()


def _root() -> Path:
    if chosen := os.environ.get("PLAIT_CACHE_DIR"):
        return Path(chosen) / "kernels"
    import platformdirs

    return platformdirs.user_cache_path("plait", appauthor=False) / "kernels"


class KernelCache:
    """One that cannot be written, or that another process prunes, costs only the time to compile again."""

    def __init__(self) -> None:
        self._folder = _root() / _SOURCE
        with contextlib.suppress(OSError):
            # Marks this version as in use.
            os.utime(self._folder)

    def read(self, name: str) -> bytes | None:
        """The cached code, if it is there and whole."""
        try:
            stored = (self._folder / name).read_bytes()
        except OSError:
            return None
        code = stored[_DIGEST_BYTES:]
        return code if stored[:_DIGEST_BYTES] == _checksum(name, code) else None

    def write(self, name: str, code: bytes) -> None:
        with contextlib.suppress(OSError):
            if not self._folder.exists():
                self._folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                self._folder.mkdir(exist_ok=True, mode=0o700)
                self._prune()
            with tempfile.TemporaryDirectory(dir=self._folder) as folder:
                draft = Path(folder, name)
                draft.write_bytes(_checksum(name, code) + code)
                draft.replace(self._folder / name)

    def _prune(self) -> None:
        others = [
            path for path in self._folder.parent.iterdir() if _VERSION.fullmatch(path.name) and path.name != _SOURCE
        ]
        others.sort(key=lambda path: path.stat().st_mtime, reverse=True)
        for path in others[KEPT_VERSIONS - 1 :]:
            shutil.rmtree(path, ignore_errors=True)


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
