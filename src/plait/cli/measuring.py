"""What `plait perplexity` and `plait imatrix` share: a text read in chunks, and a file to write at the end."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from plait.cli import loading
from plait.cli.parser import Parser, UsageError, refuse_words
from plait.cli.terminal import read_input
from plait.errors import FileError


def add_flags(parser: Parser) -> None:
    parser.takes("-f TEXT")
    parser.epilog = "Here -c is the number of tokens in a chunk, and defaults to 512."
    add = parser.add_argument
    add("-f", "--file", help="the text, or - for standard input")
    add("--chunks", type=int, default=-1, metavar="N", help="the most chunks to read (default: all)")
    add("--force", action="store_true", help="replace the file to write if it exists")
    loading.add_flags(parser)
    # Nothing is generated, so a drafting head would only take time and memory.
    parser.set_defaults(speculate=False)


def read_text(args: Namespace) -> str | None:
    refuse_words(args.words)
    if args.ctx_size is not None and args.ctx_size < 1:
        raise UsageError(f"-c is the number of tokens in a chunk, so it cannot be {args.ctx_size}")
    # llama.cpp drops a file's last newline.
    return None if args.file is None else read_input(args.file).removesuffix("\n")


def most_chunks(args: Namespace) -> int | None:
    return None if args.chunks == -1 else int(args.chunks)


def target(name: str, force: bool) -> Path:
    """Checked now, since the work before the first write can take hours."""
    path = Path(os.path.expanduser(name))
    if os.path.lexists(path) and not os.path.isfile(path):
        raise FileError(f"{path} is not a regular file; name the file to write")
    if os.path.lexists(path) and not force:
        raise FileError(f"{path} already exists; --force replaces it")
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        raise FileError(f"cannot write {path}: its folder is missing or read-only")
    return path


@contextmanager
def chunk_bar(args: Namespace) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call after each chunk, with the chunks done and the chunks in all."""
    from plait.engine.progress import progress_bar

    with ExitStack() as stack:
        advance = None

        def progress(_: int, total: int) -> None:
            nonlocal advance
            advance = advance or stack.enter_context(progress_bar("Chunks", total, shown=not args.quiet))
            advance(1)

        yield progress
