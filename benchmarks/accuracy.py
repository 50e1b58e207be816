"""How far plait and llama.cpp are from the original model, on the same GGUF files.

The original runs in transformers, in float32. The figures are the mean KL divergence over every position of the
text, and how often the most likely token is the same. The default text is Python's own language reference.

python benchmarks/accuracy.py HuggingFaceTB/SmolLM2-135M-Instruct FILE.gguf [FILE.gguf ...]
"""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from peer import Peer

import plait
from plait.measure.scores import Prediction, Tally


def original(name: str, text: str, chunks: int, length: int) -> tuple[list[list[int]], list[np.ndarray]]:
    """Chunks of tokens from all over the text, and the logits after each token."""
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(text, verbose=False)
    if len(ids) < chunks * length:
        raise SystemExit(f"the text has {len(ids)} tokens, and {chunks * length} are needed")
    pieces = [ids[i * (len(ids) // chunks) :][:length] for i in range(chunks)]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        return pieces, [model(torch.tensor([piece])).logits[0].numpy() for piece in pieces]


def ours(path: Path, pieces: list[list[int]], threads: int) -> Iterator[np.ndarray]:
    with plait.load(path, threads=threads, quiet=True) as model:
        context = model.context(size=len(pieces[0]))
        for piece in pieces:
            batch = plait.Batch()
            batch.add(tokens=piece, outputs="all")
            yield context.decode(batch).logits
            context.remove(0)


def theirs(path: Path, pieces: list[list[int]], threads: int) -> Iterator[np.ndarray]:
    with closing(Peer(path, threads, len(pieces[0]))) as peer:
        for piece in pieces:
            yield peer.decode({0: piece}, "all")
            peer.clear()


def distance(pieces: list[list[int]], expected: list[np.ndarray], results: Iterable[np.ndarray]) -> tuple[float, float]:
    tally = Tally()
    for piece, truths, logits in zip(pieces, expected, results, strict=True):
        # Neither figure depends on the next token, so the last row, which has none, is given the first.
        for token, truth, row in zip(np.roll(piece, -1), truths, logits, strict=True):
            tally.add(token, Prediction.of(row), Prediction.of(truth))
    scores = tally.scores()
    return scores.kl.value, scores.same_top.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original", help="the hub name or folder that the files were made from")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("-t", "--threads", type=int, default=2)
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n\n".join(topics.values())
    pieces, expected = original(args.original, text, args.chunks, args.length)
    print("| File | KL: plait | llama.cpp | Ratio | Same top token: plait | llama.cpp |")
    print("|---|---|---|---|---|---|")
    for path in args.files:
        (kl, same), (peer_kl, peer_same) = (
            distance(pieces, expected, run(path, pieces, args.threads)) for run in (ours, theirs)
        )
        print(
            f"| {path.stem} | {kl:.3g} | {peer_kl:.3g} | {kl / peer_kl:.2f} | {same:.1%} | {peer_same:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
