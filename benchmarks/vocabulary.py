"""What a large vocabulary and a long text cost, beside llama.cpp, in milliseconds of processor time.

The model is a toy with the tokenizer of VOCABULARY, a GGUF file such as llama.cpp's models/ggml-vocab-gemma-4.gguf.

python benchmarks/vocabulary.py VOCABULARY [--parts tokenizer chats doors sampling]
"""

import argparse
import ctypes
import itertools
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import psutil
from generate import SAMPLERS
from peer import silent_llama_cpp
from structured import CONSTRAINTS
from toys import least, row, toy

import plait
from plait.api import read_tokenizer
from plait.engine.grammar.matcher import Compiler
from plait.engine.sampling.adjusters import adjusters
from plait.engine.sampling.sampler import Sampler, log_probabilities
from plait.formats import open_checkpoint

sys.path.append(str(Path(__file__).parents[1]))
from tests.server.process import Server

llama = silent_llama_cpp()
HELLO = "Write a short story about a lighthouse keeper."
PICKS = 16
# Enough texts that the whole tokenizer has been built.
WARM_UPS = 20
CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def megabyte() -> str:
    """A quarter is Python's manual, and the rest is its library's source."""
    sources = (path.read_text("utf-8") for path in sorted(Path(os.__file__).parent.glob("[a-d]*.py")))
    return ("".join(topics.values())[: 2**18] + "".join(sources))[: 2**20]


class PeerVocabulary:
    def __init__(self, path: Path) -> None:
        params = llama.llama_model_default_params()
        params.vocab_only = True
        self.vocab = llama.llama_model_get_vocab(llama.llama_model_load_from_file(os.fsencode(path), params))

    def encode(self, text: str) -> np.ndarray:
        raw = text.encode()
        ids = np.empty(len(raw) + 8, np.int32)
        room = ids.ctypes.data_as(llama.llama_token_p)
        return ids[: llama.llama_tokenize(self.vocab, raw, len(raw), room, len(ids), True, True)]


def tokenizer(path: Path) -> None:
    text, peer = megabyte(), PeerVocabulary(path)
    chinese = "".join(map(chr, np.random.default_rng(0).zipf(1.2, 2**16) % 3000 + 0x4E00)).replace("\u4e05", "\u3002\n")

    def ours():
        return read_tokenizer(open_checkpoint(path))

    for name, sample in (("a line", HELLO), ("16 kB", text[: 2**14]), ("1 MB", text)):
        ways = (lambda s=sample: ours().encode(s)), (lambda s=sample: PeerVocabulary(path).encode(s))
        row(f"Open the file and tokenize {name}", *(least(way, 2) for way in ways))
    for name, sample in (("1 MB", text), ("200 kB of random Chinese", chinese)):
        built = ours()
        for _ in range(WARM_UPS):
            built.encode(HELLO * 8)
        first, theirs = least(lambda b=built, s=sample: b.encode(s), 1), least(lambda s=sample: peer.encode(s), 1)
        row(f"Tokenize {name}", first, theirs)
        row("The same, after an edit", least(lambda b=built, s=sample: b.encode(s[:99] + s[100:])), theirs)
    ids = built.encode(text)
    print("The ids are", "the same" if ids == peer.encode(text).tolist() else "different")
    given, room = np.array(ids, np.int32), ctypes.create_string_buffer(2**21)

    def in_c(given: np.ndarray) -> int:
        address = given.ctypes.data_as(llama.llama_token_p)
        return llama.llama_detokenize(peer.vocab, address, len(given), room, len(room), True, True)

    def from_python() -> str:
        return ctypes.string_at(room, in_c(np.fromiter(ids, np.int32, len(ids)))).decode()

    row("Detokenize 1 MB, the first time", least(lambda: built.decode(ids), 1), least(from_python, 1))
    row("The same, again", least(lambda: built.decode(ids), 9), least(from_python, 9))
    row("The same, with llama.cpp's ids and text left in C", None, least(lambda: in_c(given), 9))


def conversation(text: str, turns: int) -> list[dict]:
    size, roles = len(text) // turns, itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": text[size * turn : size * (turn + 1)]} for turn in range(turns)]


def chats(path: Path) -> None:
    """Everything between a call and the engine's queue. llama.cpp's column is its tokenizer alone."""
    text, peer = megabyte(), PeerVocabulary(path)
    with plait.load(path, threads=1, quiet=True) as model:

        def prepare(messages: list[dict]) -> None:
            with suppress(plait.ContextLengthError):
                model.chat_request(messages, model.defaults)

        for _ in range(WARM_UPS):
            prepare(conversation(HELLO, 1))
        for name, size, turns in (("64 kB", 2**16, 101), ("128 kB", 2**17, 1001), ("1 MB, refused", 2**20, 1)):
            messages, theirs = conversation(text[-size:], turns), least(lambda s=size: peer.encode(text[-s:]), 1)
            row(f"The next turn of {turns} messages, {name}", least(lambda m=messages: prepare(m)), theirs)
        ids = model.tokenize(text)[:60_000]
        row("A prompt of 60,000 ids", least(lambda: model.request(ids, model.defaults)))


def doors(path: Path) -> None:
    """The command line and the server, as processes. Each refuses the megabyte, as it is too long for the context."""
    text, file = megabyte(), path.with_name("prompt.txt")
    file.write_text(text, "utf-8")
    for name, words in (("tokenize", ["-f", file]), ("run", ["-f", file]), ("run", [HELLO, "-n", "1", "-t", "1"])):
        command = [sys.executable, "-m", "plait", name, path, *words]

        def run(command: list = command) -> None:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)

        row(f"plait {name}, {'1 MB' if file in words else 'a line'}", least(run, 2, lambda: sum(os.times()[2:4])))
    with Server(path, "-t", 1) as server:
        process = psutil.Process(server.process.pid)
        for _ in range(WARM_UPS):
            server.post("/v1/chat/completions", {"messages": conversation(HELLO, 1), "max_tokens": 1})
        for name, route, body in (
            ("/tokenize, 1 MB", "/tokenize", {"content": text}),
            ("A chat of 1 MB, refused", "/v1/chat/completions", {"messages": conversation(text, 1)}),
        ):
            spent = least(lambda r=route, b=body: server.post(r, b), 1, lambda: sum(process.cpu_times()[:2]))
            row(f"HTTP: {name}", spent)


def peer_chain(options: plait.SamplingOptions, size: int):
    if options.mirostat:
        links = [llama.llama_sampler_init_temp(options.temperature), llama.llama_sampler_init_mirostat_v2(0, 5, 0.1)]
    else:
        links = [
            llama.llama_sampler_init_penalties(size, 64, options.repeat_penalty, 0, 0),
            llama.llama_sampler_init_top_n_sigma(options.top_n_sigma),
            llama.llama_sampler_init_top_k(options.top_k),
            llama.llama_sampler_init_typical(options.typical_p, 0),
            llama.llama_sampler_init_top_p(options.top_p, 0),
            llama.llama_sampler_init_min_p(options.min_p, 0),
            llama.llama_sampler_init_temp(options.temperature),
            llama.llama_sampler_init_dist(0),
        ]
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    for link in links:
        llama.llama_sampler_chain_add(chain, link)
    return chain


class PeerContext:
    """Holds one row of logits, so that llama.cpp samples as it does when generating."""

    def __init__(self, path: Path) -> None:
        model = llama.llama_model_load_from_file(os.fsencode(path), llama.llama_model_default_params())
        params = llama.llama_context_default_params()
        params.n_threads = params.n_threads_batch = 1
        self.context, token = llama.llama_init_from_model(model, params), (llama.llama_token * 1)(0)
        assert llama.llama_decode(self.context, llama.llama_batch_get_one(token, 1)) == 0

    def pick(self, chain, logits: np.ndarray) -> float:
        ctypes.memmove(llama.llama_get_logits_ith(self.context, -1), logits.ctypes.data, logits.nbytes)
        return least(lambda: llama.llama_sampler_sample(chain, self.context, -1), 1)


def peer_mask(grammar, logits: np.ndarray) -> float:
    """Milliseconds in llama.cpp's grammar. Filling in its list of candidates, which it must also do, is left out."""
    candidates = np.zeros(len(logits), CANDIDATE)
    candidates["id"], candidates["logit"] = np.arange(len(logits)), logits
    listed = llama.llama_token_data_array(candidates.ctypes.data_as(llama.llama_token_data_p), len(logits), -1, False)
    return least(lambda: llama.llama_sampler_apply(grammar, ctypes.byref(listed)), 1)


def sampling(path: Path) -> None:
    words, peer, random = read_tokenizer(open_checkpoint(path)), PeerVocabulary(path), np.random.default_rng(0)
    size, context = words.size, PeerContext(path)
    # Probabilities fall by a power of their rank, as a trained model's do, over a floor of noise.
    ranked = np.logaddexp(20 - 2 * np.log(np.arange(1, size + 1)), random.normal(0, 2, size)).astype(np.float32)
    rows = [random.permutation(ranked) for _ in range(PICKS)]

    def picks(options: plait.SamplingOptions, grammar=None) -> float:
        sampler = Sampler(options, adjusters(options, range(64), [], words.token_bytes), grammar=grammar)
        return float(np.median([least(partial(sampler.pick, logits.copy()), 1) for logits in rows]))

    for name, given in (SAMPLERS | {"top_k=0": {"top_k": 0}}).items():
        options = plait.SamplingOptions().updated(given)
        chain = peer_chain(options, size)
        row(f"Sample: {name}", picks(options), float(np.median([context.pick(chain, logits) for logits in rows])))
    row("20 log-probabilities", least(lambda: log_probabilities(rows[0], 0, 20), PICKS))

    start = time.process_time()
    compiler = Compiler(words, size)
    row("Index the vocabulary for grammars, once", (time.process_time() - start) * 1000)
    text = 'root ::= [^\\n]+ "\\n"'
    constraints = {"GBNF, any line": {"grammar": text}, "JSON string": {"json_schema": {"type": "string"}}}
    for name, constraint in (constraints | CONSTRAINTS).items():
        options = plait.SamplingOptions().updated(constraint | {"seed": 0})
        compiling = least(lambda o=options: compiler.matcher(o), 1)
        theirs = None
        if "grammar" in constraint:
            grammar = llama.llama_sampler_init_grammar(peer.vocab, constraint["grammar"].encode(), b"root")
            theirs = min(peer_mask(grammar, logits) for logits in rows[:2])
        row(f"{name}: compile", compiling)
        row(f"{name}: sample", picks(options, compiler.matcher(options).copy()))
        whole = picks(options.updated({"top_k": 0}), compiler.matcher(options).copy())
        row(f"{name}: sample with a whole mask", whole, theirs)


PARTS = {part.__name__: part for part in (tokenizer, chats, doors, sampling)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("vocabulary", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = toy(folder, vocabulary=args.vocabulary)
        row("milliseconds", "plait", "llama.cpp")
        for part in args.parts:
            PARTS[part](path)


if __name__ == "__main__":
    main()
