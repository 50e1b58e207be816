import signal
from functools import cache

import pytest

from plait.errors import FileError
from plait.formats import open_checkpoint
from tests.tiny import Tiny


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama") is a small random model, built once. Options go to `save_tiny`."""
    return cache(lambda name, **options: Tiny(name, tmp_path_factory.mktemp(name), **options))


@pytest.fixture(scope="session")
def drafter(tiny, tmp_path_factory):
    """drafter("eagle3") is a small random drafter, with its `target`. tests/drafters.py has the names."""

    def make(name):
        from tests.drafters import DRAFTERS

        kind, target, options = DRAFTERS[name]
        return kind(tmp_path_factory.mktemp(name), tiny(target), options)

    return cache(make)


@pytest.fixture(scope="session")
def headed(tiny, tmp_path_factory):
    """headed("glm4moe") is that tiny model with a random MTP head, of as many blocks as a second argument says."""
    from tests.mtp import Headed

    made = cache(lambda name, count: Headed(name, tiny(name), tmp_path_factory.mktemp(name), count))
    return lambda name, count=1: made(name, count)


@pytest.fixture(scope="session")
def published():
    """published("org/repo") is a real model's checkpoint. The test is skipped if it is not cached and out of reach."""

    def fetch(name):
        try:
            return open_checkpoint(name)
        except FileError as error:
            if "could not be downloaded" not in str(error):
                raise
            pytest.skip(str(error))

    return cache(fetch)


@pytest.fixture(scope="session")
def decider(tiny, tmp_path_factory):
    """decider("d3") is a small random decision model. tests/deciders.py has the names."""
    from tests.deciders import make

    made = cache(lambda name: make(name, tmp_path_factory.mktemp(name), tiny, made))
    return made
