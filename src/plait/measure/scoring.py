"""`perplexity`: a model's scores on a text, alone or against a base model."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from plait.api import Model
from plait.engine.adapting import Scales
from plait.errors import InputError
from plait.formats.logits import SavedLogits, logits_writer
from plait.measure.chunks import USUAL_CHUNK, ChunkReader, Text, Tokens, check_generates, chunked
from plait.measure.scores import Prediction, Scores, Tally
from plait.runtime.checks import whole

PathLike = str | os.PathLike[str]


def _check_vocabulary(model: Model, base_name: object, size: int) -> None:
    if size != (own := model.description.vocab_size):
        raise InputError(f"{model.name} has a vocabulary of {own} and {base_name} of {size}; they cannot be compared")


def _check_base(model: Model, base: Model, chunks: Tokens) -> None:
    check_generates(base)
    _check_vocabulary(model, base.name, base.description.vocab_size)
    for token in np.unique(chunks).tolist():
        if model.tokenizer.token_bytes(token) != base.tokenizer.token_bytes(token):
            raise InputError(f"token {token} differs between {model.name} and {base.name}; they cannot be compared")


def _saved_chunks(model: Model, saved: SavedLogits, text: Text | None, size: int | None, most: int | None) -> Tokens:
    _check_vocabulary(model, saved.path, saved.vocabulary)
    chunks = saved.chunks[: None if most is None else whole("the number of chunks", most, 1)]
    if size not in (None, own := chunks.shape[1]):
        raise InputError(f"{saved.path} has chunks of {own} tokens, not {size}")
    if text is not None and not np.array_equal(chunked(model, text, own, len(chunks)), chunks):
        raise InputError(f"{saved.path} was saved from other tokens than this text's; give no text to use its own")
    return chunks


def _predictions(
    model: Model, chunks: Tokens, stack: ExitStack, adapters: Scales | None = None
) -> Iterator[Iterator[tuple[int, Prediction]]]:
    size = chunks.shape[1]
    reader = ChunkReader(model, stack.enter_context(closing(model.context(size, sequences=1))), size, adapters)
    return map(reader.read, chunks)


def perplexity(
    model: Model,
    text: Text | None = None,
    *,
    adapters: Scales | None = None,
    base: Model | None = None,
    base_logits: PathLike | None = None,
    save_logits: PathLike | None = None,
    chunk_size: int | None = None,
    chunks: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Scores:
    """Cut a text or a list of token ids into chunks, and score the second half of each, as llama-perplexity does.

    Args:
        adapters: Scales by adapter, for `model` alone.
        base: The model to compare with.
        base_logits: A file that `save_logits` or llama-perplexity wrote, in place of `base`. It brings its own text.
        save_logits: Where to write this model's predictions. An existing file is replaced.
        chunk_size: The tokens in a chunk: 512 by default.
        chunks: The most chunks to read.
        progress: Gets the chunks done and the chunks in all.
    """
    check_generates(model)
    if base is not None and base_logits is not None:
        raise InputError("compare with a base model or with its saved logits, not both")
    with ExitStack() as stack:
        expected: Iterator[Prediction] = iter(())
        if base_logits is not None:
            saved = SavedLogits(Path(os.path.expanduser(base_logits)))
            tokens, expected = _saved_chunks(model, saved, text, chunk_size, chunks), map(Prediction.saved, saved)
        elif text is None:
            raise InputError("give a text to score, or saved logits")
        else:
            tokens = chunked(model, text, USUAL_CHUNK if chunk_size is None else chunk_size, chunks)
        if base is not None:
            _check_base(model, base, tokens)
            expected = (row for chunk in _predictions(base, tokens, stack) for _, row in chunk)
        found, write = _predictions(model, tokens, stack, adapters), None
        if save_logits is not None:
            path = Path(os.path.expanduser(save_logits))
            write = stack.enter_context(logits_writer(path, tokens, model.description.vocab_size))
        tally = Tally()
        for done, rows in enumerate(found, 1):
            for token, prediction in rows:
                tally.add(token, prediction, next(expected, None))
                if write:
                    write(prediction.log_probabilities())
            if progress:
                progress(done, len(tokens))
        return tally.scores()
