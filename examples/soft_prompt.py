"""Mix text and embedding rows in one prompt.  Usage: python examples/soft_prompt.py [MODEL]"""

import sys

import numpy as np

import plait

model = plait.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")


def input_rows(text: str) -> np.ndarray:
    """The text's token embeddings, [tokens, width]: the input of layer 0."""
    batch = plait.Batch()
    batch.add(tokens=model.tokenize(text, add_special=False))
    return model.context(size=64).decode(batch, taps=[0]).taps[0]


# A trained soft prompt would come from np.load. These rows are points on the way from one word to another.
france, japan = input_rows(" France")[-1:], input_rows(" Japan")[-1:]
for share in (0.0, 0.3, 0.7, 1.0):
    rows = (1 - share) * france + share * japan
    reply = model.generate(["The capital of", rows, " is"], max_tokens=6, temperature=0)
    print(f"{share:.0%} Japan: {reply.text!a}")
