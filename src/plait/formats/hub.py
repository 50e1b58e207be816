"""Models by their Hugging Face hub name. Once one is cached, opening it needs no network and no slow import."""

import glob
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from plait.errors import FileError, PlaitError, UnsupportedError
from plait.formats.files import atomic_path, read_object
from plait.formats.selection import PEFT_CONFIG, select
from plait.formats.settings import Settings
from plait.formats.wrapped import is_package, unwrapped

NAME = re.compile(r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(\w[-.\w]*/\w[-.\w]*)(?::([-.\w/]+))?", re.ASCII)
# Beside the snapshots: which files the repository has. Without it, a file that another program had no use for
# could not be told from one that does not exist.
_LISTING = "plait-listing.json"

# Is shown config.json before any weights are downloaded, and raises if they would be of no use.
Screen = Callable[[Mapping[str, Any]], object]


class Select(Protocol):
    """Picks the files to download, as `select` does for a model."""

    def __call__(self, owner: str, files: Sequence[str], tag: str | None, *, weights: bool) -> list[str]: ...


def _cache() -> Path:
    """The folder that huggingface_hub documents as its cache."""
    home = os.environ.get("HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    cache = os.environ.get("HF_HUB_CACHE", os.environ.get("HUGGINGFACE_HUB_CACHE", os.path.join(home, "hub")))
    return Path(os.path.expandvars(os.path.expanduser(cache)))


def _target(snapshot: Path, needed: list[str]) -> Path:
    if missing := [file for file in needed if not (snapshot / file).is_file()]:
        raise FileError(f"{snapshot / missing[0]} is missing")
    return snapshot / needed[0] if needed[0].lower().endswith((".gguf", PEFT_CONFIG)) else snapshot


def _write_listing(home: Path, snapshot: str | None, files: list[str]) -> None:
    with suppress(FileError, OSError):
        home.mkdir(parents=True, exist_ok=True)
        with atomic_path(home / _LISTING) as partial:
            partial.write_text(json.dumps({"snapshot": snapshot, "files": files}))


def _download(repo: str, tag: str | None, weights: bool, screen: Screen | None, select: Select, home: Path) -> Path:
    import huggingface_hub

    info = huggingface_hub.model_info(repo, timeout=15)
    files = [file.rfilename for file in info.siblings or ()]
    needed = select(repo, files, tag, weights=weights)
    if screen and "config.json" in needed:
        try:
            config = read_object(Path(huggingface_hub.hf_hub_download(repo, "config.json", cache_dir=home.parent)))
            if not is_package(config):
                screen(unwrapped(config))
        except UnsupportedError as error:
            raise UnsupportedError(f"{repo}: {error}") from None
    patterns = [glob.escape(file) for file in needed]
    if not (home / _LISTING).exists():
        # Without it, what a broken download leaves would pass for the whole repository.
        _write_listing(home, info.sha, files)
    snapshot = Path(huggingface_hub.snapshot_download(repo, allow_patterns=patterns, cache_dir=home.parent))
    _write_listing(home, snapshot.name, files)
    return _target(snapshot, needed)


def _reason(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"the hub answered {status}; check the name, and for a gated or private model run `hf auth login`"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def fetch(repo: str, tag: str | None, *, weights: bool, screen: Screen | None, select: Select = select) -> Path:
    """The local GGUF file or folder of a repository, downloading only what is needed and missing."""
    home = _cache() / f"models--{repo.replace('/', '--')}"
    with suppress(PlaitError):
        listing = Settings(read_object(home / _LISTING))
        needed = select(repo, listing.items("files", str), tag, weights=weights)
        return _target(home / "snapshots" / listing.text("snapshot"), needed)
    try:
        return _download(repo, tag, weights, screen, select, home)
    except PlaitError:
        raise
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        # Offline, whatever another program has cached is the best there is.
        with suppress(PlaitError, OSError):
            snapshot = home / "snapshots" / (home / "refs" / "main").read_text().strip()
            files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
            if not (home / _LISTING).exists():
                return _target(snapshot, select(repo, files, tag, weights=weights))
        raise FileError(f"{repo} is not a file or folder, and could not be downloaded: {_reason(error)}") from error


class Repository(NamedTuple):
    """The repository that a cached file came from."""

    name: str
    snapshot: Path
    files: list[str]

    def fetch(self, file: str) -> Path:
        """Another file of the same revision."""
        if (self.snapshot / file).is_file():
            return self.snapshot / file
        import huggingface_hub

        try:
            cache = self.snapshot.parents[2]
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.snapshot.name, cache_dir=cache))
        except Exception as error:  # As in `fetch`.
            raise FileError(f"{file} of {self.name} could not be downloaded: {_reason(error)}") from error


def repository_of(path: Path) -> Repository | None:
    """None unless `fetch` brought the file."""
    for snapshot in path.parents:
        home = snapshot.parent.parent
        if snapshot.parent.name == "snapshots" and (home / _LISTING).is_file():
            listing = Settings(read_object(home / _LISTING))
            if listing.text("snapshot") == snapshot.name:
                name = home.name.removeprefix("models--").replace("--", "/")
                return Repository(name, snapshot, listing.items("files", str))
    return None
