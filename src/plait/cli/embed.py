"""`plait embed`: vectors for texts, or a reranker's scores."""

import os
from argparse import BooleanOptionalAction, Namespace
from pathlib import Path
from time import perf_counter

from plait.cli import adapters, loading
from plait.cli.parser import Parser, UsageError
from plait.cli.terminal import note, read_input, stdin_is_terminal


def configure(parser: Parser) -> None:
    parser.takes("[TEXT ...]")
    parser.epilog = "Without TEXT, each line of standard input that is not blank is a text. The result is JSON."
    add = parser.add_argument
    add("-p", "--prompt", action="append", default=[], metavar="TEXT", help="a text, as a flag")
    add("-f", "--file", help="read the texts from a file, one a line")
    add("-o", "--output", metavar="FILE.npy", help="write a NumPy array instead of printing JSON")
    add("--pooling", choices=("mean", "cls", "last"), help="default: the model's own")
    add("--normalize", action=BooleanOptionalAction, help="scale vectors to length 1 (default: as the model says)")
    add("--truncate", action="store_true", help="cut a text that is too long, rather than refuse it")
    add("--query", metavar="TEXT", help="with a reranker: score each text for this query")
    loading.add_flags(parser)
    adapters.add_flags(parser)


def execute(args: Namespace) -> None:
    import numpy as np

    from plait.formats.files import atomic_path

    if args.query is not None and (args.pooling or args.normalize is not None):
        raise UsageError("--query gives scores, so it takes no --pooling or --normalize")
    if args.output is not None and not args.output.lower().endswith(".npy"):
        raise UsageError("--output writes a .npy file; for JSON, redirect standard output")
    texts = [*args.prompt, *args.words]
    if args.file is not None or not (texts or stdin_is_terminal()):
        texts += [line for line in read_input(args.file).split("\n") if line.strip()]
    if not texts:
        raise UsageError("give some texts, or pipe them in, one a line")

    with loading.load(args) as model:
        scales = adapters.load(model, args)
        start = perf_counter()
        if args.query is None:
            result = model.embed(
                texts, pooling=args.pooling, normalize=args.normalize, truncate=args.truncate, adapters=scales
            )
        else:
            result = model.rerank(args.query, texts, truncate=args.truncate, adapters=scales)
        seconds = perf_counter() - start
    if args.output is None:
        # A float32's own `str` is the shortest text that reads back as it.
        rows = (f"[{', '.join(map(str, row))}]" if row.ndim else str(row) for row in result)
        print("[" + ",\n ".join(rows) + "]", flush=True)
    else:
        with atomic_path(Path(os.path.expanduser(args.output))) as partial, partial.open("wb") as file:
            np.save(file, result)
    if not args.quiet:
        note(f"[{len(texts)} texts in {seconds:.2f} s]")
