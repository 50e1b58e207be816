from contextlib import ExitStack
from functools import cache

import pytest

from tests.server.process import Server

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINKING_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "<think>{% if enable_thinking is false %}</think>{% endif %}{% endif %}"
)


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


@pytest.fixture(scope="session")
def thinker(serve, tiny, tmp_path_factory):
    """The tiny llama, with a template that opens its answer with reasoning unless enable_thinking is false."""
    template = tmp_path_factory.mktemp("thinker") / "template.jinja"
    template.write_text(THINKING_TEMPLATE)
    return serve(tiny("llama").folder, "--chat-template-file", template)
