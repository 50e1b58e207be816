from functools import cache

import pytest

from plait.errors import FileError
from plait.formats import open_checkpoint
from tests.tiny import Tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama") is a small random model, built once. Options go to `save_tiny`."""
    return cache(lambda name, **options: Tiny(name, tmp_path_factory.mktemp(name), **options))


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
