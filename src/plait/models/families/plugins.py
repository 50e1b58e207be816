"""Families that other packages register. This is imported only for a model that no built-in family knows."""

from collections import defaultdict
from importlib.metadata import EntryPoint, entry_points

from plait.errors import PlaitError
from plait.models.family import Family

GROUP = "plait.families"


def named(architecture: str) -> Family | None:
    """Only the plug-in with that name is imported."""
    entries = _entries().get(architecture)
    return _load(entries) if entries else None


def reading(model_type: str, built_in: frozenset[str]) -> Family | None:
    """The family with a source of this `model_type`. Entry points do not say, so every plug-in is imported."""
    found: list[tuple[EntryPoint, Family]] = []
    for architecture, entries in _entries().items():
        family = _load(entries)
        if any(source.model_type == model_type for source in family.sources):
            if architecture in built_in:
                raise PlaitError(f"{_title(entries[0])} clashes with plait's own {architecture}; uninstall it")
            found.append((entries[0], family))
    if len(found) > 1:
        raise PlaitError(f"{_title(found[0][0])} and {_title(found[1][0])} both read {model_type}; uninstall one")
    return found[0][1] if found else None


def _entries() -> dict[str, list[EntryPoint]]:
    entries = defaultdict[str, list[EntryPoint]](list)
    for entry in sorted(entry_points(group=GROUP), key=_title):
        entries[entry.name].append(entry)
    return entries


def _load(entries: list[EntryPoint]) -> Family:
    entry, *others = entries
    if others:
        raise PlaitError(f"{_title(entry)} and {_title(others[0])} have the same name; uninstall one")
    try:
        family = entry.load()
    except (Exception, SystemExit) as error:  # importing runs its code, which can raise anything
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise PlaitError(f"{_title(entry)} cannot be imported ({cause}); mend or uninstall it") from error
    if not isinstance(family, Family):
        raise PlaitError(f"{_title(entry)} is broken: {entry.value} is a {type(family).__name__}, not a Family")
    if family.architecture != entry.name:
        raise PlaitError(f"{_title(entry)} is broken: its name must be its architecture, {family.architecture}")
    return family


def _title(entry: EntryPoint) -> str:
    return f"the plug-in {entry.name} of {entry.dist.name if entry.dist else entry.module}"
