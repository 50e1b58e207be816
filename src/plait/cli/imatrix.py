"""`plait imatrix`: an importance matrix, which tells a quantizer where accuracy matters."""

import os
from argparse import BooleanOptionalAction, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from plait.cli import loading, measuring
from plait.cli.parser import Parser, UsageError
from plait.cli.terminal import note, write

if TYPE_CHECKING:
    from plait.formats.imatrix import Imatrix


def configure(parser: Parser) -> None:
    add = parser.add_argument
    add("-o", "--output", "--output-file", default="imatrix.gguf", metavar="FILE", help="default: imatrix.gguf")
    add("--output-format", choices=("gguf", "dat"), default="gguf", type=str.lower, help="dat is the older form")
    add("--in-file", action="append", default=[], metavar="FILE", help="add this earlier matrix; repeatable")
    add("--chunk", "--from-chunk", type=int, default=0, metavar="N", help="skip this many chunks")
    add("--process-output", action="store_true", help="gather for the output head too")
    add("--parse-special", action="store_true", help="read control markers in the text as their tokens")
    add("--ppl", action=BooleanOptionalAction, default=True, help="print the perplexity too, which takes longer")
    add("-ofreq", "--output-frequency", type=int, default=10, metavar="N", help="write the file every N chunks (10)")
    add("--save-frequency", type=int, default=0, metavar="N", help="keep a copy, FILE.at_N, every N chunks")
    measuring.add_flags(parser)
    # Adding files together needs no model.
    parser.set_defaults(model="")


def execute(args: Namespace) -> None:
    from plait.formats.imatrix import open_imatrix

    args.model = args.model or (args.words.pop(0) if args.words else None)
    if min(args.output_frequency, args.save_frequency) < 0:
        raise UsageError("--output-frequency and --save-frequency count chunks, and 0 is never")
    text = measuring.read_text(args)
    if not (args.in_file if text is None else args.model):
        raise UsageError("name a model and a text (-f FILE), or matrices to add together (--in-file FILE)")
    path = measuring.target(args.output, args.force)
    earlier = [open_imatrix(name) for name in args.in_file]
    matrix = sum(earlier[1:], earlier[0]) if text is None else _gather(args, text, path, earlier)
    matrix.save(path, args.output_format)
    if args.quiet:
        return
    if unseen := [name for name, sums in matrix.sums.items() if not sums.counts.all()]:
        count = sum(int((matrix.sums[name].counts == 0).sum()) for name in unseen)
        note(f"{count} experts' matrices saw no token, the first in {unseen[0]}; a longer, more varied text helps.")
    note(f"Wrote {path}: {len(matrix.sums)} tensors, from {matrix.chunks} chunks of {matrix.chunk_size} tokens.")


def _gather(args: Namespace, text: str, path: Path, earlier: "list[Imatrix]") -> "Imatrix":
    from plait.measure import imatrix
    from plait.measure.chunks import USUAL_CHUNK

    args.ctx_size = args.ctx_size or USUAL_CHUNK
    with loading.load(args) as model, measuring.chunk_bar(args) as advance:

        def progress(matrix: "Imatrix", total: int) -> None:
            advance(done := matrix.chunks, total)
            if done == 1:
                sum(earlier, matrix)  # refuses another model's file now, not at the end
            if args.output_frequency and done % args.output_frequency == 0 and done < total:
                sum(earlier, matrix).save(path, args.output_format)
            if args.save_frequency and done % args.save_frequency == 0:
                sum(earlier, matrix).save(measuring.target(f"{path}.at_{done}", args.force), args.output_format)

        matrix, scores = imatrix(
            model,
            text,
            chunk_size=args.ctx_size,
            chunks=measuring.most_chunks(args),
            first_chunk=args.chunk,
            process_output=args.process_output,
            parse_special=args.parse_special,
            score=args.ppl,
            dataset=os.path.basename(args.file),
            progress=progress,
        )
    if scores:
        write(f"Perplexity {scores.perplexity.value:.4f} +/- {scores.perplexity.error:.4f}\n")
    return sum(earlier, matrix)
