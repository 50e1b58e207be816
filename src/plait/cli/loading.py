"""The flags that say how to load a model, for every command that runs one."""

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from typing import TYPE_CHECKING

import plait
from plait.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from plait.api import Model
    from plait.api.devices import Spread

_DRAFT = ("-md", "--model-draft", "--spec-draft-model", "-hfd", "--hf-repo-draft")
_DRAFT_MIN = "check this many guesses whatever they cost (0)"


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("loading").add_argument
    add("-mm", "--mmproj", metavar="FILE", help="a GGUF model's vision encoder (default: the one beside it)")
    add("--image-max-tokens", type=int, metavar="N", help="the most for a picture (default: the model's own)")
    add("--quant", metavar="TYPE", help="quantize float weights as they load, to a type such as Q8_0 or Q4_K_M")
    add("-t", "--threads", type=int, metavar="N", help="default: one for each core")
    add("-dev", "--device", default="cpu", help="cpu (default), cuda, cuda:N, or several GPUs with commas between")
    add("-ngl", "--gpu-layers", "--n-gpu-layers", metavar="N", type=_layers, help="at most this many layers on GPUs")
    add("-cmoe", "--cpu-moe", action="store_true", help="keep all the experts on the host")
    add("-ncmoe", "--n-cpu-moe", type=int, default=0, metavar="N", help="keep those of the first N layers there")
    add("-ot", "--override-tensor", action="append", metavar="REGEX=DEVICE,...", help="place weights by name")
    add("--expert-cache", metavar="SIZE", help="memory for experts, such as 200M, or off (default: on if needed)")
    add("-c", "--ctx-size", type=int, metavar="N", help="tokens in the context (default: the model's trained length)")
    add("-ub", "--ubatch-size", type=int, default=512, metavar="N", help="prompt tokens computed at once (512)")
    add("-b", "--batch-size", type=int, metavar="N", help="an upper bound on -ub")
    add("-np", "--parallel", type=int, default=1, metavar="N", help="sequences generated at once (%(default)s)")
    add("-ctk", "--cache-type-k", default="F16", type=str.upper, metavar="TYPE", help="F16 (default) or Q8_0")
    add("-ctv", "--cache-type-v", default="F16", type=str.upper, metavar="TYPE", help="must be the same as -ctk")
    add("--rope-scaling", choices=("none", "linear", "yarn"), help="default: the model's own")
    add("--rope-scale", type=float, metavar="X", help="the factor by which to stretch the context")
    add("--rope-freq-base", type=float, metavar="X", help="default: the model's own")
    add("--yarn-orig-ctx", type=int, metavar="N", help="the length that YaRN stretches")
    add("-q", "--quiet", "--log-disable", action="store_true", help="print no progress or speed on stderr")
    add = parser.add_argument_group("speculation").add_argument
    add(*_DRAFT, metavar="MODEL", help="a small model with the same vocabulary, or a drafting head")
    add("--speculate", action=BooleanOptionalAction, help="guess tokens ahead, to check many a step (default: on)")
    add("--draft-max", "--draft", "--draft-n", "--spec-draft-n-max", type=int, metavar="N", help="guesses a step (16)")
    add("--draft-min", "--draft-n-min", "--spec-draft-n-min", type=int, default=0, metavar="N", help=_DRAFT_MIN)
    # llama.cpp's recipes nearly all have these. Here a draft goes on a GPU if it fits, and its odds are measured.
    add("-ngld", "--gpu-layers-draft", "--draft-p-min", "--spec-draft-p-min", dest="draft_tuning", help=SUPPRESS)


def _layers(text: str) -> int | None:
    """In llama.cpp a negative number, too, sets no bound."""
    try:
        return None if text.lower() in ("auto", "all") or int(text) < 0 else int(text)
    except ValueError:
        raise ArgumentTypeError(f"give a number, auto or all, not {text!r}") from None


def _tensor_devices(flags: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for flag in flags:
        # Only a comma after a device parts two rules, so a pattern may hold one, as in {1,2}.
        for rule in re.sub(r"(=[\w: ]+),", r"\1\n", flag).split("\n"):
            pattern, _, device = rule.rpartition("=")
            if not (pattern.strip() and device):
                raise InputError(f"-ot takes REGEX=DEVICE, such as exps=CPU, not {flag!r}")
            found.setdefault(pattern.strip(), device)
    return found


def load(args: Namespace, chat_template: str | None = None, stages: "Spread | None" = None) -> "Model":
    if args.cache_type_k != args.cache_type_v:
        raise UnsupportedError(f"-ctk {args.cache_type_k} with -ctv {args.cache_type_v}: give both the same type")
    rope = {
        "rope.scaling.type": args.rope_scaling,
        "rope.scaling.factor": args.rope_scale,
        "rope.freq_base": args.rope_freq_base,
        "rope.scaling.original_context_length": args.yarn_orig_ctx,
    }
    # In llama.cpp's flags, 0 or -1 asks for the default.
    return plait.load(
        args.model,
        mmproj=args.mmproj,
        image_max_tokens=None if args.image_max_tokens in (0, -1) else args.image_max_tokens,
        draft=args.model_draft,
        speculate=args.speculate,
        draft_max=args.draft_max,
        draft_min=args.draft_min,
        quant=args.quant,
        threads=None if args.threads in (0, -1) else args.threads,
        device=stages or args.device,
        gpu_layers=args.gpu_layers,
        cpu_moe=args.cpu_moe or args.n_cpu_moe,
        tensor_devices=_tensor_devices(args.override_tensor or ()),
        expert_cache=args.expert_cache,
        kv_type=args.cache_type_k,
        context_size=args.ctx_size or None,
        micro_batch=min(args.ubatch_size, args.batch_size or args.ubatch_size),
        max_sequences=args.parallel,
        chat_template=chat_template,
        overrides={key: value for key, value in rope.items() if value},
        quiet=args.quiet,
    )
