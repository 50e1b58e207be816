"""Times constrained answers against plain ones of the same length, alternating the two.

python benchmarks/structured.py MODEL [--widen 262144]
"""

import argparse
import statistics
import time

import numpy as np

import plait
from plait.engine.grammar import native
from plait.engine.grammar.lark import lark_source
from plait.engine.grammar.matcher import Matcher
from plait.engine.sampling.sampler import Sampler

ASK = [{"role": "user", "content": "Describe five cats in JSON, each with a name, an age and a long story."}]
CAT = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}},
    "required": ["name", "age", "story"],
    "additionalProperties": False,
}
CONSTRAINTS = {
    "json_mode": {"json_mode": True},
    "json_schema": {"json_schema": {"type": "array", "items": CAT, "minItems": 5}},
    "regex": {"regex": r"([A-Z][a-z]+ is \d+ years old and [a-z ,]+\.\n){20}"},
    "GBNF": {"grammar": r'root ::= ("- " [A-Z] [a-z]+ ", " [0-9]+ ": " [^\n]+ "\n"){20}'},
}
SAMPLERS = {"default": {}, "greedy": {"temperature": 0}, "top_k=0": {"top_k": 0}}


def rates(model: plait.Model, constraint: dict, sampler: dict, args: argparse.Namespace) -> str:
    shares = []
    for seed in range(args.repeats):
        held = model.chat(ASK, max_tokens=args.tokens, seed=seed, **constraint, **sampler)
        plain = model.chat(ASK, max_tokens=len(held.tokens), ignore_eos=True, seed=seed, **sampler)
        shares.append(held.output_rate / plain.output_rate)
    return f"{statistics.median(shares):.0%} of {plain.output_rate:.0f}/s"


def time_widened(model: plait.Model, size: int, count: int) -> None:
    """Sampling alone, on the model's logits, with pairs of its tokens added as unlikely tokens up to `size`."""
    tokenizer, random = model.tokenizer, np.random.default_rng(0)
    tokens = [tokenizer.token_bytes(token) for token in range(model.description.vocab_size)]
    tokens += [tokens[a] + tokens[b] for a, b in random.integers(256, 8000, (size - len(tokens), 2))]
    for marker in tokenizer.vocabulary.markers.values():
        tokens[marker.id] = b"\xff" + tokens[marker.id]
    table, context = native.token_table(tokens, sorted(tokenizer.end_tokens)), model.context()
    print(f"{'microseconds a token':22}", *(f"{name:>14}" for name in SAMPLERS))
    for name, constraint in {"plain": {}, **CONSTRAINTS}.items():
        cells = []
        for given in SAMPLERS.values():
            options, grammar = model.options(constraint | given | {"seed": 0}), None
            if constraint:
                grammar = Matcher(native.compile_lark(table, lark_source(options, tokenizer)), size, name)
            sampler, pending, times = Sampler(options, grammar=grammar), model.template.encode(ASK), []
            context.remove(0)
            while len(times) < count and not (grammar and grammar.finished):
                batch = plait.Batch()
                batch.add(pending)
                logits = context.decode(batch).logits[0]
                row = np.concatenate([logits, np.full(size - len(logits), logits.min())])
                start = time.perf_counter()
                pending = [sampler.pick(row) % len(logits)]
                times.append(time.perf_counter() - start)
            cells.append(f"{statistics.mean(times) * 1e6:14.0f}")
        print(f"{name:22}", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a GGUF file, a folder or a hub name")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--widen", type=int, help="time sampling by itself instead, on a vocabulary of this size")
    args = parser.parse_args()

    model = plait.load(args.model, threads=args.threads, speculate=False, quiet=True)
    if args.widen:
        time_widened(model, args.widen, args.tokens)
        return
    print(f"{'':12}", *(f"{name:>14}" for name in SAMPLERS))
    for name, constraint in CONSTRAINTS.items():
        print(f"{name:12}", *(f"{rates(model, constraint, sampler, args):>14}" for sampler in SAMPLERS.values()))


if __name__ == "__main__":
    main()
