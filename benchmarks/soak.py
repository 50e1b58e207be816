"""Mixed requests from many clients on loopback: a tenth disconnect and a tenth are malformed.

It fails on a 5xx, a leaked page, growing memory, or a greedy answer that differs from its solo answer.

python benchmarks/soak.py MODEL [--requests 2000] [--clients 32]
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.append(str(Path(__file__).parents[1]))
from tests.server.process import Answer, Server

# Too small for all clients at once, so that answers wait and lose their cache.
CONTEXT = 256
MAX_GROWTH_MIB = 16
TOPICS = ("rivers", "bread", "chess", "the moon", "owls", "trains", "glass", "jazz", "tides", "maps", "bees", "snow")
SCHEMA = {"type": "object", "properties": {"fact": {"type": "string"}}, "required": ["fact"]}
# What differs between two runs of one request.
VOLATILE = frozenset(
    {"id", "item_id", "created", "created_at", "completed_at", "usage", "timings", "tokens_cached", "obfuscation"}
)


class Case(NamedTuple):
    path: str
    body: dict


def cases(tokens: int) -> list[Case]:
    found = []
    for number, topic in enumerate(TOPICS):
        text = f"Tell me about {topic}."
        messages = [{"role": "user", "content": text}]
        greedy, limit = {"temperature": 0, "stream": number % 2 == 0}, {"max_tokens": 1 + number % tokens}
        found += [
            Case("/v1/chat/completions", {"messages": messages, **greedy, **limit}),
            Case("/v1/chat/completions", {"messages": messages, "json_schema": SCHEMA, **greedy, **limit}),
            Case("/v1/completions", {"prompt": text, "logprobs": 2, "echo": number % 3 == 0, **greedy, **limit}),
            Case("/v1/completions", {"prompt": text, "n": 2, "seed": number, **limit}),
            Case("/v1/messages", {"model": "any", "messages": messages, **greedy, **limit}),
            Case("/v1/responses", {"input": text, "max_output_tokens": limit["max_tokens"], **greedy}),
            Case("/completion", {"prompt": text, "n_predict": limit["max_tokens"], **greedy}),
            Case("/v1/embeddings", {"input": text}),
        ]
    return found


def content(answer: Answer) -> object:
    def steady(value: object) -> object:
        if isinstance(value, dict):
            return {name: steady(item) for name, item in value.items() if name not in VOLATILE}
        return list(map(steady, value)) if isinstance(value, list) else value

    return steady(answer.events or answer.json)


def malformed(case: Case, chance: random.Random) -> bytes:
    text = json.dumps(case.body)
    wrong = json.dumps(case.body | {chance.choice(sorted(case.body.keys() - {"json_schema", "model"})): {"a": [None]}})
    return chance.choice([text[: chance.randrange(len(text))], wrong, "[" * 5000, '{"unheard_of": 1}']).encode()


def act(server: Server, solo: list[tuple[Case, object]], seed: int) -> str:
    """One request, and what came of it. Outcomes in capitals are failures."""
    chance = random.Random(seed)
    case, expected = chance.choice(solo)
    if seed % 10 == 0:
        # With no limit, where the dialect allows that, so that there is work to cancel.
        limits = ("max_output_tokens", "n_predict", *(() if case.path == "/v1/messages" else ("max_tokens",)))
        connection = server.send("POST", case.path, {name: v for name, v in case.body.items() if name not in limits})
        time.sleep(chance.uniform(0, 0.5))
        connection.close()
        return "disconnected"
    if seed % 10 == 1:
        status = server.post(case.path, malformed(case, chance)).status
        return "malformed, got 400" if status == 400 else f"MALFORMED, GOT {status} FROM {case.path}"
    answer = server.post(case.path, case.body)
    if answer.status != 200:
        return f"GOT {answer.status} FROM {case.path}"
    return "equal to solo" if content(answer) == expected else f"DIFFERENT FROM {case.path}"


def pages_when_full(server: Server, token: int) -> float:
    """A prompt that fills the context pushes all else out, so any further page that is still held has leaked."""
    server.wait_for(requests_processing=0, requests_deferred=0)
    assert server.post("/v1/completions", {"prompt": [token] * CONTEXT, "max_tokens": 1}).status == 200
    return server.metrics()["pages"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=8, help="the longest answer")
    args = parser.parse_args()

    with Server(args.model, "-c", CONTEXT) as server, ThreadPoolExecutor(args.clients) as pool:
        process, pages = psutil.Process(server.process.pid), pages_when_full(server, 100)
        solo = [(case, content(server.post(*case))) for case in cases(args.tokens)]
        start, outcomes, memory = time.perf_counter(), Counter(), []
        for count, outcome in enumerate(pool.map(lambda seed: act(server, solo, seed), range(args.requests)), 1):
            outcomes[outcome] += 1
            if count % max(args.requests // 4, 1) == 0:
                memory.append(process.memory_info().rss / 2**20)
        seconds, leaked = time.perf_counter() - start, pages_when_full(server, 101) - pages
        # The log also has the requests whose clients left before the status came.
        errors = sum(mark in line for line in server.log.splitlines() for mark in (" 500 ", " 503 ", "ended by error"))
        pauses = server.metrics()["pauses_total"]

    print(f"{args.requests} requests from {args.clients} clients in {seconds:.0f} s, with {pauses:.0f} pauses")
    for outcome, count in outcomes.most_common():
        print(f"{count:6} {outcome}")
    print(f"{errors:6} server errors\n{leaked:6.0f} leaked pages")
    print("MiB resident after each quarter:", *(f"{mib:.0f}" for mib in memory))
    failed = any(outcome[0].isupper() for outcome in outcomes) or memory[-1] - memory[0] > MAX_GROWTH_MIB
    return int(bool(failed or errors or leaked))


if __name__ == "__main__":
    sys.exit(main())
