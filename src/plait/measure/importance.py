"""`imatrix`: how large each matrix's inputs are on a text."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from plait.api import Model
from plait.formats.imatrix import Imatrix
from plait.measure.chunks import USUAL_CHUNK, ChunkReader, Text, check_generates, chunked
from plait.measure.probe import Probe
from plait.measure.scores import Scores, Tally
from plait.runtime.context import Context

_HEADS = ("output.weight", "token_embd.weight")
# Every layer's inputs are held until a step ends, so steps are cut to fit this, down to a size that is still quick.
_STEP_BYTES = 256 << 20
_FEWEST_ROWS = 32


class Gathered(NamedTuple):
    matrix: Imatrix
    scores: Scores | None


def imatrix(
    model: Model,
    text: Text,
    *,
    chunk_size: int = USUAL_CHUNK,
    chunks: int | None = None,
    first_chunk: int = 0,
    process_output: bool = False,
    parse_special: bool = False,
    score: bool = False,
    dataset: str = "text",
    progress: Callable[[Imatrix, int], None] | None = None,
) -> Gathered:
    """Read a text or a list of token ids in chunks, as llama-imatrix does. `matrix.save(path)` writes the result.

    Args:
        chunks: The most chunks to read, from `first_chunk` on.
        process_output: Gather for the output head too.
        parse_special: Read control markers in the text as their tokens.
        score: Measure the perplexity on the way.
        dataset: The text's name, for the file.
        progress: Gets the matrix so far after each chunk, and the chunks in all.
    """
    check_generates(model)
    tokens = chunked(model, text, chunk_size, chunks, first=first_chunk, parse_special=parse_special)
    description, size, tally = model.description, tokens.shape[1], Tally()
    probe = Probe(description.tensors, skipped=() if process_output else _HEADS)
    rows = max(_STEP_BYTES // probe.row_bytes(description.graph()), _FEWEST_ROWS)
    with closing(model.context(1, sequences=1)) as usual:
        backend = probe.watching(model.backend)
        context = Context(
            description, backend, size=size, micro_batch=usual.micro_batch, kv_type=usual.kv_type, sequences=1
        )
    with closing(context):
        reader = ChunkReader(model, context, size, None, rows)
        for done, chunk in enumerate(tokens, 1):
            for token, prediction in reader.read(chunk, score=score, whole_head=process_output):
                tally.add(token, prediction)
            matrix = Imatrix(dict(probe.sums), (dataset,), done, size)
            if progress:
                progress(matrix, len(tokens))
    return Gathered(matrix, tally.scores() if score else None)
