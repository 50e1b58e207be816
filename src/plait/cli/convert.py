"""`plait convert`: a model as one GGUF file, and its vision encoder as another."""

import os
import signal
from argparse import Namespace
from contextlib import ExitStack

from plait.cli.parser import Parser, UsageError, refuse_words
from plait.cli.terminal import note
from plait.convert import convert
from plait.convert.mixes import MIXES
from plait.engine.progress import progress_bar
from plait.errors import FileError


def configure(parser: Parser) -> None:
    parser.takes("OUT.gguf [TYPE]")
    add = parser.add_argument
    add("--type", "--outtype", help=f"{', '.join(mix.name for mix in MIXES)} (default: F16)")
    add("--imatrix", metavar="FILE", help="an importance matrix, from `plait imatrix` or llama.cpp")
    add("--target-model", "--target-model-dir", metavar="MODEL", help="the model that a drafter is for")
    add("--allow-requantize", action="store_true", help="accept weights that are already quantized; the losses add up")
    add("-t", "--threads", type=int, metavar="N", help="default: one for each core")
    add("--force", action="store_true", help="replace OUT.gguf if it exists")
    add("-q", "--quiet", action="store_true", help="print no progress on stderr")


def execute(args: Namespace) -> None:
    if not args.words:
        raise UsageError("name the GGUF file to write")
    if args.type is None and len(args.words) > 1:
        args.type = args.words.pop(1)  # as llama-quantize takes it
    refuse_words(args.words[1:])
    target = os.path.expanduser(args.words[0])
    if os.path.isfile(target) and not args.force:
        raise FileError(f"{target} already exists; --force replaces it")
    with ExitStack() as stack:
        # `kill` should remove the unfinished file, as Ctrl-C does.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        advance, written = None, 0

        def progress(done: int, total: int) -> None:
            nonlocal advance, written
            advance = advance or stack.enter_context(progress_bar("Writing MiB", total >> 20, shown=not args.quiet))
            advance((done >> 20) - written)
            written = done >> 20

        files, left_out, unguided = convert(
            args.model,
            target,
            "F16" if args.type is None else args.type,
            imatrix=args.imatrix,
            drafts_for=args.target_model,
            requantize=args.allow_requantize,
            overwrite=args.force,
            threads=args.threads,
            progress=progress,
        )
    if left_out:
        note(f"Only the text model was written: {left_out}")
    if unguided:
        note(f"The importance matrix has nothing for {len(unguided)} of the matrices, such as {unguided[0]}.")
    if not args.quiet:
        for file in files:
            note(f"Wrote {file} ({os.path.getsize(file) / 1e6:,.1f} MB).")
