"""plait's server and command line beside llama.cpp's, as a user meets them: wall-clock seconds, with default settings.

Both servers get the same requests. Speculation is off, so that neither gains from what an answer happens to say.

python benchmarks/interfaces.py FILE.gguf BIN    BIN is the folder that holds llama-server and llama-completion
"""

import argparse
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from serve import MESSAGES, PAUSE_SECONDS, SCHEMA

sys.path.append(str(Path(__file__).parents[1]))
from tests.server.process import Client, Server

TEXT = "".join(topics.values())
CLIENTS, CONTEXT, TOKENS = 8, 8192, 64
ANSWER = {"n_predict": TOKENS, "ignore_eos": True, "seed": 1}


def passage(number: int, characters: int) -> str:
    """Each number gives one that no cache has."""
    start = number * 1009 % (len(TEXT) - characters)
    return f"{number}. {TEXT[start : start + characters]}"


def ask(server: Client, path: str, body: dict) -> None:
    answer = server.post(path, body)
    assert answer.status == 200, answer.text


def crowd(server: Client, turn: int) -> None:
    bodies = [{"prompt": passage(100 + CLIENTS * turn + i, 200), "stream": True, **ANSWER} for i in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda body: ask(server, "/completion", body), bodies))


def editing(server: Client, turn: int) -> None:
    """A file is read, and then completed again after each of six edits near its end."""
    text = passage(1000 + turn, 2000)
    for edit in range(7):
        ask(server, "/completion", {"prompt": f"{text[:-100]}{edit}{text[-100:]}", **ANSWER, "n_predict": 8})


REQUESTS: dict[str, Callable[[Client, int], None]] = {
    f"A streamed chat answer of {TOKENS} tokens": lambda server, turn: ask(
        server,
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": passage(turn, 100)}], "stream": True, **ANSWER},
    ),
    "The same length in a JSON schema": lambda server, turn: ask(
        server, "/v1/chat/completions", {"messages": MESSAGES, "json_schema": SCHEMA, "max_tokens": TOKENS, "seed": 1}
    ),
    f"{CLIENTS} clients at once": crowd,
    "A prompt of 3,000 characters": lambda server, turn: ask(
        server, "/completion", {"prompt": passage(50 + turn, 3000), "n_predict": 1}
    ),
    "A file and six edits of it": editing,
    "Tokenizing 1 MB": lambda server, turn: ask(server, "/tokenize", {"content": (TEXT * 3)[turn : turn + 10**6]}),
}


@contextmanager
def llama_server(program: Path, *flags: object) -> Iterator[Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        client = Client(free.getsockname()[1])
    command = [program, *map(str, (*flags, "--host", "127.0.0.1", "--port", client.port, "--kv-unified"))]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError):
                    if client.get("/health").status == 200:
                        break
                time.sleep(PAUSE_SECONDS)
            else:
                raise SystemExit(f"{program} did not start")
            yield client
        finally:
            process.kill()


def show(title: str, work: Callable, engines: tuple, repeats: int) -> None:
    def seconds(engine: object, turn: int) -> float:
        time.sleep(PAUSE_SECONDS)
        start = time.perf_counter()
        work(engine, turn)
        return time.perf_counter() - start

    # The first turn compiles kernels and pages the file in.
    ours, theirs = np.array([[seconds(engine, turn) for engine in engines] for turn in range(repeats + 1)])[1:].T
    print(f"| {title} | {np.median(ours):.2f} | {np.median(theirs):.2f} | {np.median(theirs / ours):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("bin", type=Path)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--repeats", type=int, default=3)
    args = parser.parse_args()
    flags = ("-t", args.threads, "-c", CONTEXT)

    print("| Work | plait, seconds | llama.cpp | Ratio |\n|---|---|---|---|")
    with (
        Server(args.model, *flags, "-np", CLIENTS, "--no-speculate") as ours,
        llama_server(args.bin / "llama-server", "-m", args.model, *flags, "-np", CLIENTS) as theirs,
    ):
        for title, work in REQUESTS.items():
            show(f"HTTP: {title}", work, (ours, theirs), args.repeats)

    def command(program: list, turn: int) -> None:
        given = ("-m", args.model, *flags, "-no-cnv", "-p", passage(turn, 500), "-n", TOKENS, "--ignore-eos")
        subprocess.run([*program, *map(str, given)], stdin=subprocess.DEVNULL, capture_output=True, check=True)

    programs = [sys.executable, "-m", "plait", "run", "--no-speculate"], [args.bin / "llama-completion"]
    show(f"Command line: start, read 500 characters, write {TOKENS} tokens", command, programs, args.repeats)


if __name__ == "__main__":
    main()
