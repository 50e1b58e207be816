"""What test_ray.py runs inside the namespace. One private Ray, started by `plait serve --stages 2`, serves them all."""

import ipaddress
import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import plait
from plait.cluster.session import connected
from plait.errors import LostError, NoRoomError, UnavailableError
from plait.placement.needs import Needs, Weight
from tests.adapters import random_adapter
from tests.cluster import namespace
from tests.cluster.namespace import named
from tests.server.process import Server, read

KEY = {"authorization": "Bearer secret"}
ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}
_joined = ExitStack()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def listening(process):
    return [one.laddr for one in process.net_connections("inet") if one.status in ("LISTEN", "NONE")]


@cache
def staged(model):
    assert namespace.inside()
    return Server(model, "--stages", 2, "-t", 1, "--no-speculate")


@cache
def head(model):
    """The private Ray's address and token, as only its owner can read them."""
    staged(model)
    (gcs,) = named("gcs_server")
    return f"127.0.0.1:{listening(gcs)[0].port}", gcs.environ()["RAY_AUTH_TOKEN"]


def join(model):
    if "ray" not in sys.modules:
        address, os.environ["RAY_AUTH_TOKEN"] = head(model)
        _joined.enter_context(connected(address, 0))


@cache
def replicated(model, plain):
    address, os.environ["RAY_AUTH_TOKEN"] = head(model)
    return Server(plain, "--replicas", 2, "--ray", address, "-t", 1, "-c", 32768, "--api-key", "secret")


def texts(lines):
    return "".join(json.loads(line[6:])["choices"][0]["text"] for line in lines if line.startswith(b"data: {"))


def stage_dies_mid_answer(model):
    server, options = staged(model), {"max_tokens": 200, "seed": 1, "ignore_eos": True}
    prompts = ["Once upon a time " * 5, "the other one"]
    with plait.load(model, threads=1, quiet=True) as whole:
        expected = [whole.generate(prompt, **options).text for prompt in prompts]
    assert re.findall(r"stage (\d) on 127.0.0.1: layer", server.log) == ["1", "2"], server.log
    victim = named("ray::StageWorker")[0]
    waiting = server.send("POST", "/v1/completions", {"prompt": prompts[1], **options})
    with closing(server.send("POST", "/v1/completions", {"prompt": prompts[0], "stream": True, **options})) as stream:
        response = stream.getresponse()
        first = response.readline()
        victim.kill()
        assert [texts([first, *response]), read(waiting).json["choices"][0]["text"]] == expected
    metrics = server.metrics()
    assert metrics["rows_total"] > metrics["prompt_tokens_total"] + metrics["tokens_predicted_total"], "none was reread"
    assert re.search(r"has died\n(.*\n)*.* is back", server.log), server.log
    again = server.post("/v1/completions", {"prompt": prompts[0], **options}).json
    assert again["choices"][0]["text"] == expected[0] and again["usage"]["prompt_tokens_details"]["cached_tokens"]


def _outputs(model, path):
    """Tokens and embeddings in micro-batches that overlap, a fork, a saved sequence, an adapter and guesses."""
    description, rng = model.description, np.random.default_rng(0)
    context, adapter = model.context(size=1024, sequences=4), random_adapter(description, 0)
    first, second = plait.Batch(), plait.Batch()
    first.add(tokens=rng.integers(0, 200, 130).tolist(), seq=0, outputs="all")
    first.add(embeddings=rng.normal(size=(9, description.input_width)).astype(np.float32), seq=0, outputs="none")
    first.add(tokens=rng.integers(0, 200, 60).tolist(), seq=1)
    found = [context.decode(first, hidden="all", taps=[0, 2])]
    context.copy(0, 2)
    context.save(path, seq=1)
    context.load(path, seq=3)
    for seq in range(4):
        second.add(tokens=[seq + 5] * 35, seq=seq, adapters={adapter: 1.5} if seq == 3 else None)
    found.append(context.decode(second))
    arrays = [array for one in found for array in (one.logits, one.hidden, *one.taps.values()) if array is not None]
    assert all(array.flags.writeable for array in arrays)
    reply = model.generate("the thin", max_tokens=8, seed=1, logprobs=2, ignore_eos=True)
    assert reply.usage.drafted_tokens or not description.head
    return [*(array.tobytes() for array in arrays), path.read_bytes(), reply.logprobs]


def same_bits(model, folder, count, path):
    join(model)
    from plait.cluster.pipeline import Stages

    options = {"threads": 1, "quiet": True, "draft_min": 2}
    with Stages(count) as stages, plait.load(folder, device=stages, **options) as parted:
        held = [set(stage._matrices) for stage in parted.backend.backends]
        layers = [{int(n) for one in own for n in re.findall(r"^blk\.(\d+)", one.name)} for own in held]
        assert len(layers) == count and sum(map(len, layers)) == len(set.union(*layers)), layers
        found = _outputs(parted, path)
    with plait.load(folder, **options) as whole:
        assert found == _outputs(whole, path)


def stage_stays_down(model, plain):
    """While it cannot come back, calls fail at once. Rows from before its death are never built on."""
    join(model)
    from plait.cluster.pipeline import Stages

    before = set(named("ray::StageWorker"))
    batch = plait.Batch()
    batch.add(tokens=[1, 2, 3], seq=0)
    with Stages(1) as stages, plait.load(plain, device=stages, threads=1, quiet=True) as parted:
        context, (stage,) = parted.context(size=64), parted.backend.backends
        expected = context.decode(batch).logits
        with (
            patch("plait.cluster.stage.roomiest", side_effect=UnavailableError("no machine")),
            patch("plait.cluster.stage.PATIENCE_SECONDS", 0.2),
        ):
            (victim,) = set(named("ray::StageWorker")) - before
            victim.kill()
            with pytest.raises(UnavailableError, match="stage 1 has died"):
                parted.generate("a", max_tokens=2)
        until(lambda: not stage._link.lost.is_set())
        with pytest.raises(LostError):
            context.decode(batch)
        assert context.length(0) == 0 and np.array_equal(context.decode(batch).logits, expected)
        assert parted.generate("a", max_tokens=2, ignore_eos=True).usage.output_tokens == 2


def machines_share_by_memory(model):
    join(model)
    from plait.cluster.machines import roomiest
    from plait.cluster.pipeline import Stages

    offers = {"small": (True, 1, 1), "large": (True, 1, 3), "dead": (False, 1, 9), "head": (True, 0, 9)}
    nodes = [
        {"NodeID": name, "NodeManagerAddress": name, "Alive": alive, "Resources": {"CPU": cpus, "memory": memory}}
        for name, (alive, cpus, memory) in offers.items()
    ]
    taken = []
    with patch("ray.nodes", return_value=nodes):
        for _ in range(3):
            taken.append(roomiest(taken))
    assert [machine.id for machine in taken] == ["large", "small", "large"]
    stages, weights = Stages(2), [Weight(f"blk.{layer}.w", 2**20, 2**20, layer) for layer in range(40)]
    stages._stages = [SimpleNamespace(name="", free_bytes=lambda size=size: size << 20) for size in (90, 30)]
    assert [part.layers for part in stages._placement(Needs(40, weights)).parts.values()][1:] == [
        range(30),
        range(30, 40),
    ]
    with pytest.raises(NoRoomError, match="the stages have 90 MiB, 30 MiB free"):
        stages._placement(Needs(40, [weight._replace(size=2**22, packed=2**22) for weight in weights]))


def counts(server, name):
    text = server.get("/metrics", KEY).text
    return {int(at): float(value) for at, value in re.findall(rf':{name}{{replica="(\d)"}} (\S+)', text)}


def replicas_keep_conversations(model, plain):
    server, options = replicated(model, plain), {"max_tokens": 4, "temperature": 0}
    system = {"role": "system", "content": "Shared by all."}
    chats = [[system, {"role": "user", "content": f"{name} " * 20}] for name in "abcd"]
    sizes = [0] * len(chats)
    with plait.load(plain, threads=1, quiet=True) as whole:
        # In this order, taking turns would send every follow-up to the wrong replica.
        for number in (0, 1, 2, 3, 1, 0, 3, 2):
            reply = server.post("/v1/chat/completions", {"messages": chats[number], **options}, KEY).json
            message, usage = reply["choices"][0]["message"], reply["usage"]
            assert message["content"] == whole.chat(chats[number], **options).text
            assert usage["prompt_tokens_details"]["cached_tokens"] >= sizes[number], (number, usage)
            sizes[number] = usage["prompt_tokens"]
            chats[number] += [{"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}]
    assert counts(server, "requests_total") == {0: 4, 1: 4}


def replicas_keep_the_guard(model, plain):
    server, body = replicated(model, plain), {"prompt": "a", "max_tokens": 1}
    assert [server.post("/v1/completions", body).status, server.get("/metrics").status] == [401, 401]
    assert [server.get("/health").status, server.get("/").status, server.get("/no", KEY).status] == [200, 200, 404]
    assert server.post("/v1/completions", body, KEY | {"host": "other.example"}).status == 403
    wrong = server.post("/v1/messages", b"{", KEY)
    assert (wrong.status, wrong.json["type"]) == (400, "error")
    assert "--replicas" in server.post("/lora-adapters", [], KEY).text
    for stream in (True, False):
        connections = [server.send("POST", "/v1/completions", ENDLESS | {"stream": stream}, KEY) for _ in range(2)]
        until(lambda: counts(server, "requests_processing") == {0: 1, 1: 1})
        for connection in connections:
            connection.close()
        until(lambda: counts(server, "requests_processing") == {0: 0, 1: 0})
    assert sum(counts(server, "tokens_predicted_total").values()) < ENDLESS["max_tokens"], "they ran to their ends"
    assert "POST /v1/messages 400" in server.log, server.log


def replica_dies_mid_answer(model, plain):
    """Each replica has a stream and a plain request. The victim's stream ends in an error; its other one moves."""
    server, body = replicated(model, plain), {"prompt": "b", "max_tokens": 1500, "ignore_eos": True, "seed": 1}
    streams = [server.send("POST", "/v1/completions", ENDLESS | {"stream": True}, KEY) for _ in range(2)]
    responses = [stream.getresponse() for stream in streams]
    plains = [server.send("POST", "/v1/completions", body, KEY) for _ in range(2)]
    until(lambda: counts(server, "requests_processing") == {0: 2, 1: 2})
    named("ray::ServeReplica")[0].kill()
    # The streams take turns, as the survivor's would go on for minutes.
    lines = (line for pair in zip(*responses, strict=False) for line in pair)
    error = json.loads(next(line for line in lines if line.startswith(b'data: {"error"'))[6:])["error"]
    assert (error["type"], error["code"]) == ("server_error", "unavailable")
    for stream in streams:
        stream.close()
    one, other = (read(connection).json["choices"] for connection in plains)
    assert one == other
    until(lambda: len(counts(server, "requests_processing")) == 2)


def replica_cannot_load(model, path):
    address, os.environ["RAY_AUTH_TOKEN"] = head(model)
    command = [sys.executable, "-m", "plait", "serve", path, "--port", "0", "--replicas", "1", "--ray", address]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 1 and re.fullmatch(r"plait: error: \S+ does not exist.*\n", ended.stderr), ended.stderr


def stays_on_loopback(model, plain):
    import grpc

    replicated(model, plain)
    addresses = [ipaddress.ip_address(one.ip) for process in namespace.members() for one in listening(process)]
    assert len(addresses) > 10 and all((getattr(one, "ipv4_mapped", 0) or one).is_loopback for one in addresses)
    assert namespace.unroutable() == 0
    address, token = head(model)
    assert not any(token in word for process in namespace.members() for word in process.cmdline())
    with grpc.insecure_channel(address) as channel:
        call = channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")
        assert call(b"", metadata=[("authorization", f"Bearer {token}")], timeout=30)
        for metadata in ([], [("authorization", "Bearer wrong")]):
            with pytest.raises(grpc.RpcError) as refusal:
                call(b"", metadata=metadata, timeout=30)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def nothing_outlives_the_server(model, plain):
    guest, owner = replicated(model, plain), staged(model)
    guest.process.terminate()
    assert guest.process.wait(60) == 0, guest.log
    until(lambda: not named("ray::ServeReplica"))
    _joined.close()
    (folder,) = set(re.findall(r"/\S*?/plait-\w+", " ".join(named("gcs_server")[0].cmdline())))
    owner.process.terminate()
    assert owner.process.wait(60) == 0, owner.log
    until(lambda: not namespace.members(), 5)
    assert not Path(folder).exists() and namespace.unroutable() == 0


def nothing_outlives_a_killed_server(plain, folder):
    assert namespace.inside()
    before = set(namespace.members())
    with patch.dict(os.environ, TMPDIR=folder), Server(plain, "--stages", 1, "-t", 1):
        assert named("ray::StageWorker")
    until(lambda: set(namespace.members()) <= before, 20)
    assert not list(Path(folder).glob("plait-*"))
