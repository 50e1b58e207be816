"""Answer many questions at once, and print JSON lines.  Usage: python examples/batch_job.py [MODEL]"""

import json
import sys

import plait

model = plait.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
countries = ["France", "Japan", "Kenya", "Peru", "Canada", "Norway", "Egypt", "India"]

# The conversations share a system message, which is computed once.
system = {"role": "system", "content": "You are a geography teacher. Answer each question in one short sentence."}
conversations = [[system, {"role": "user", "content": f"What is the capital of {name}?"}] for name in countries]

for name, reply in zip(countries, model.chat_many(conversations, max_tokens=32, temperature=0), strict=True):
    print(json.dumps({"country": name, "answer": reply.text, "cached_tokens": reply.usage.cached_tokens}))
