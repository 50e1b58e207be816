"""`plait perplexity`: how well a model predicts a text, and how far it is from a base model."""

import json
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from plait.cli import adapters, loading, measuring
from plait.cli.parser import Parser, UsageError
from plait.cli.terminal import write

if TYPE_CHECKING:
    from plait.measure import Scores

# The base is the standard to measure by, so it takes no flag that costs accuracy, and no adapter.
_BASE_FLAGS = (
    *("threads", "device", "gpu_layers", "ctx_size", "ubatch_size", "batch_size", "speculate", "quiet"),
    *("rope_scaling", "rope_scale", "rope_freq_base", "yarn_orig_ctx"),
)


def configure(parser: Parser) -> None:
    add = parser.add_argument
    add("--base", metavar="MODEL", help="a model to compare with, loaded beside this one")
    add("--save-all-logits", "--kl-divergence-base", dest="logits", metavar="FILE", help="save the predictions here")
    add("--kl-divergence", action="store_true", help="compare with the predictions in that file; do not write it")
    add("--json", action="store_true", help="print the figures as JSON")
    measuring.add_flags(parser)
    adapters.add_flags(parser)


def _base_args(args: Namespace) -> Namespace:
    loading.add_flags(parser := ArgumentParser())
    given = {name: getattr(args, name) for name in _BASE_FLAGS}
    return parser.parse_args([], Namespace(model=args.base, **given))


def execute(args: Namespace) -> None:
    from plait.formats.logits import SavedLogits
    from plait.measure import perplexity
    from plait.measure.chunks import USUAL_CHUNK

    if args.kl_divergence and (args.logits is None) == (args.base is None):
        raise UsageError("--kl-divergence compares with either --kl-divergence-base FILE or --base MODEL")
    reads = args.kl_divergence and args.logits is not None
    if (text := measuring.read_text(args)) is None and not reads:
        raise UsageError("name a text to score, with -f FILE")
    saved = SavedLogits(Path(args.logits).expanduser()) if reads else None
    target = None if reads or args.logits is None else measuring.target(args.logits, args.force)
    args.ctx_size = args.ctx_size or (saved.chunks.shape[1] if saved else USUAL_CHUNK)
    with ExitStack() as stack:
        model = stack.enter_context(loading.load(args))
        scores = perplexity(
            model,
            text,
            adapters=adapters.load(model, args),
            base=None if args.base is None else stack.enter_context(loading.load(_base_args(args))),
            base_logits=saved.path if saved else None,
            save_logits=target,
            chunk_size=args.ctx_size,
            chunks=measuring.most_chunks(args),
            progress=stack.enter_context(measuring.chunk_bar(args)),
        )
    write(_as_json(scores) if args.json else _as_table(scores))


def _as_json(scores: "Scores") -> str:
    from plait.measure import Estimate

    found = {name: value for name, value in vars(scores).items() if value is not None}
    return json.dumps(found | {name: x._asdict() for name, x in found.items() if isinstance(x, Estimate)}) + "\n"


def _as_table(scores: "Scores") -> str:
    figures = (
        ("Perplexity", scores.perplexity, ".4f"),
        ("Base perplexity", scores.base_perplexity, ".4f"),
        ("Perplexity ratio", scores.perplexity_ratio, ".5f"),
        ("KL divergence", scores.kl, ".4g"),
        ("Same top token", scores.same_top, ".2%"),
        ("Probability change", scores.probability_change, ".3%"),
        ("  RMS", scores.probability_change_rms, ".3%"),
    )
    rows = {"Tokens scored": str(scores.tokens)}
    rows |= {label: f"{x.value:{form}} +/- {x.error:{form}}" for label, x, form in figures if x}
    if scores.kl_percentiles:
        rows["KL percentiles"] = ", ".join(f"{share:g}%: {x:.3g}" for share, x in scores.kl_percentiles.items())
    return "".join(f"{label:<20}{figure}\n" for label, figure in rows.items())
