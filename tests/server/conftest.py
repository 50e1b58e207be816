from contextlib import ExitStack
from functools import cache

import pytest

from tests.server.process import Server

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def serve():
    """serve(model, *flags) is a running server, shared by all tests that ask for the same one."""
    with ExitStack() as stack:
        yield cache(lambda model, *flags: stack.enter_context(Server(model, "-t", 1, *flags)))


@pytest.fixture(scope="session")
def server(serve, tiny):
    """A tiny random llama with a ChatML template and a context of 512."""
    return serve(tiny("llama").folder)


@pytest.fixture(scope="session")
def smol(serve, published):
    """A real model that can chat."""
    return serve(published(SMOL).path, "--quant", "Q8_0", "-c", 2048)
