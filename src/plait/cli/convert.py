"""`plait convert`: a model as one GGUF file, and its vision encoder as another."""

import os
from argparse import Namespace
from contextlib import ExitStack

from plait.cli.parser import Parser, UsageError, refuse_words
from plait.cli.terminal import note
from plait.errors import FileError


def configure(parser: Parser) -> None:
    parser.takes("OUT.gguf")
    parser.add_argument("--type", "--outtype", default="F16", help="F32, F16 (default), BF16 or Q8_0")
    parser.add_argument("--force", action="store_true", help="replace OUT.gguf if it exists")
    parser.add_argument("-q", "--quiet", action="store_true", help="print no progress on stderr")


def execute(args: Namespace) -> None:
    from plait.convert import convert
    from plait.engine.progress import progress_bar

    if not args.words:
        raise UsageError("name the GGUF file to write")
    refuse_words(args.words[1:])
    target = os.path.expanduser(args.words[0])
    if os.path.isfile(target) and not args.force:
        raise FileError(f"{target} already exists; --force replaces it")
    with ExitStack() as stack:
        advance, written = None, 0

        def progress(done: int, total: int) -> None:
            nonlocal advance, written
            advance = advance or stack.enter_context(progress_bar("Writing MiB", total >> 20, shown=not args.quiet))
            advance((done >> 20) - written)
            written = done >> 20

        files, left_out = convert(args.model, target, args.type, overwrite=args.force, progress=progress)
    if left_out:
        note(f"Only the text model was written: {left_out}")
    if not args.quiet:
        for file in files:
            note(f"Wrote {file} ({os.path.getsize(file) / 1e6:,.1f} MB).")
