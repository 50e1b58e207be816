from functools import cache

import pytest

from tests.tiny import Tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama") is a small random model, built once. Options go to `save_tiny`."""
    return cache(lambda name, **options: Tiny(name, tmp_path_factory.mktemp(name), **options))
