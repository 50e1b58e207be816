"""A text as llama.cpp's tools read it: in chunks of one size, each from an empty memory."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from plait.adapter import Mix
from plait.api import Model
from plait.batch import Batch
from plait.engine.adapting import Adaptation, Scales
from plait.errors import ContextLengthError, InputError, UnsupportedError
from plait.formats.logits import MIN_CHUNK, scored_rows
from plait.measure.scores import Prediction
from plait.runtime.checks import whole
from plait.runtime.context import Context

Text = str | Sequence[int]
Tokens = NDArray[np.int32]

USUAL_CHUNK = 512
# The most logits that are computed at once.
_LOGIT_BYTES = 64 << 20


def check_generates(model: Model) -> None:
    if not isinstance(model, Model):
        raise InputError(f"a model is what plait.load returns, not a {type(model).__name__}")
    if not model.description.generates:
        raise UnsupportedError(f"{model.name} predicts no tokens: it is a model for embedding or reranking")


def chunked(
    model: Model, text: Text, size: int, most: int | None, *, first: int = 0, parse_special: bool = False
) -> Tokens:
    """[chunks, size]. Tokens past the last whole chunk are left out."""
    size, first = whole("the chunk size", size, MIN_CHUNK), whole("the first chunk", first)
    most = None if most is None else whole("the number of chunks", most, 1)
    if isinstance(text, str):
        ids = model.tokenizer.opened(model.tokenize(text, add_special=False, parse_special=parse_special))
    elif isinstance(text, list | tuple | np.ndarray):
        ids = [whole("a token", token, 0, model.description.vocab_size - 1) for token in text]
    else:
        raise InputError(f"the text must be a string or a list of token ids, not {type(text).__name__}")
    if (count := len(ids) // size) <= first:
        wanted = f"one chunk of {size}" + (f" after the {first} that are skipped" if first else "")
        raise InputError(f"the text has {len(ids)} tokens, too few for {wanted}; give more text, or shorter chunks")
    return np.array(ids[: count * size], np.int32).reshape(count, size)[first:][:most]


class ChunkReader:
    """Runs one model over chunks, in a context that holds one."""

    def __init__(
        self, model: Model, context: Context, size: int, adapters: Scales | None, most_rows: int | None = None
    ) -> None:
        if size > (limit := min(context.size, model.description.max_position or size)):
            raise ContextLengthError(f"a chunk has {size} tokens, but {model.name} can hold only {limit}")
        Mix.of(adapters)  # checks them
        self._context, self._adapters = context, dict(adapters or {})
        self._opening = list(model.tokenizer.frame.before)[: size // 2]
        self._rows = min(context.micro_batch, most_rows or size)
        self._logit_rows = min(self._rows, max(_LOGIT_BYTES // (4 * model.description.vocab_size), 1))

    def read(self, chunk: Tokens, *, score: bool = True, whole_head: bool = False) -> Iterator[tuple[int, Prediction]]:
        """Computes every row. With `score`, gives each scored row's next token and its prediction.

        `whole_head` computes the logits of the other rows too.
        """
        # A model that was trained to see BOS first does badly without it.
        tokens = self._opening + chunk[len(self._opening) :].tolist()
        scored, adaptation = scored_rows(len(tokens)), Adaptation(self._adapters, tokens)
        self._context.remove(0)
        for start, stop, wanted in ((0, scored.start, False), (scored.start, len(tokens), score)):
            step = self._logit_rows if wanted or whole_head else self._rows
            for first in range(start, stop, step):
                batch = Batch()
                for low, high, mix in adaptation.runs(first, min(first + step, stop)):
                    batch.add(tokens[low:high], outputs="all", adapters=mix)
                logits = self._context.decode(batch, logits=wanted or whole_head).logits
                if wanted and logits is not None:
                    yield from zip(tokens[first + 1 :], map(Prediction.of, logits), strict=False)
