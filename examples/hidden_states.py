"""Read hidden states of several sequences from one step.  Usage: python examples/hidden_states.py [MODEL]"""

import sys

import numpy as np

import plait

model = plait.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
texts = ["The cat sat on the mat", "Prices rose again"]
tokens = [model.tokenize(text) for text in texts]

batch = plait.Batch()
for seq, ids in enumerate(tokens):
    batch.add(tokens=ids, seq=seq)
middle = model.description.layers // 2
result = model.context(size=256).decode(batch, hidden="all", taps=[middle])

# Logits come for each span's last row. Hidden states and taps come for every row, in the batch's order.
print("logits", result.logits.shape, "hidden", result.hidden.shape)
rows = zip(np.concatenate(tokens), result.taps[middle], result.hidden, strict=True)
for token, tapped, final in rows:
    word = model.detokenize([token])
    print(
        f"{word!a:12} norm at layer {middle}: {np.linalg.norm(tapped):8.1f}, at the end: {np.linalg.norm(final):6.1f}"
    )
