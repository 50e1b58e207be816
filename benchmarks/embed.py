"""Times embedding sentences of mixed length, from text to unit vectors, alternating the engines.

python benchmarks/embed.py MODEL.gguf [--reference sentence-transformers/all-MiniLM-L6-v2]
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from peer import Peer

import plait
from plait.engine.embedding import normalized, packs

PEER_SEQUENCES = 64


def sentences(count: int) -> list[str]:
    """Runs of 3 to 100 words, mostly short, from the English of Python's own help pages."""
    words = [word for text in topics.values() for word in text.split() if word.isalpha()]
    random = np.random.default_rng(0)
    lengths = random.lognormal(2.9, 0.7, count).clip(3, 100).astype(int)
    starts = random.integers(len(words) - 100, size=count)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def with_llama_cpp(peer: Peer, rows: int, width: int, texts: list[str]) -> np.ndarray:
    """Packed as plait packs them, `rows` tokens to a step."""
    tokens = [peer.tokenize(text) for text in texts]
    vectors = np.empty((len(texts), width), np.float32)
    for pack in packs([len(ids) for ids in tokens], rows, PEER_SEQUENCES):
        peer.clear()
        peer.run({seq: tokens[i] for seq, i in enumerate(pack)}, "all")
        vectors[pack] = [peer.pooled(seq, width) for seq in range(len(pack))]
    return normalized(vectors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--reference", help="the same model for sentence-transformers, which must be installed")
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--peer-rows", type=int, nargs="+", default=[128, 512], help="llama.cpp's step sizes to try")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    model = plait.load(args.model, threads=args.threads, quiet=True)
    threads, texts = model.backend.threads, sentences(args.sentences)
    engines = {"plait": model.embed}
    peer = Peer(args.model, threads, 512, PEER_SEQUENCES, embeddings=True, kv_unified=True)
    for rows in args.peer_rows:
        engines[f"llama.cpp, {rows} rows"] = partial(with_llama_cpp, peer, rows, model.description.width)
    if args.reference:
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(threads)
        reference = SentenceTransformer(args.reference, device="cpu")
        engines["sentence-transformers"] = partial(reference.encode, normalize_embeddings=True)

    seconds, vectors = {name: [] for name in engines}, {}
    for embed in engines.values():
        embed(texts[:50])
    for _ in range(args.repeats):
        for name, embed in engines.items():
            start = time.perf_counter()
            vectors[name] = embed(texts)
            seconds[name].append(time.perf_counter() - start)
    print(f"{len(texts)} sentences, {sum(len(model.tokenize(text)) for text in texts)} tokens, {threads} threads")
    for name in engines:
        rate = len(texts) / statistics.median(seconds[name])
        ratio = statistics.median(theirs / ours for theirs, ours in zip(seconds[name], seconds["plait"], strict=True))
        cosine = (vectors[name] * vectors["plait"]).sum(axis=1).min()
        print(f"{name:23}{rate:7.0f} sentences/s   plait is {ratio:.2f}x   least cosine with plait {cosine:.6f}")


if __name__ == "__main__":
    main()
