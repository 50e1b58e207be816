"""A real `plait serve` process on loopback."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple


class Answer(NamedTuple):
    status: int
    headers: Any
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        """The data of each server-sent event, without OpenAI's closing [DONE]."""
        return [json.loads(data) for data in re.findall(r"^data: (.*)$", self.text, re.MULTILINE) if data != "[DONE]"]


def read(connection):
    with closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode())


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    @cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)

    def send(self, method, path, body=None, headers=None):
        """An open connection with the request sent; a body that is not bytes goes as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection.request(method, path, data, headers or {})
        return connection

    def request(self, method, path, body=None, headers=None):
        return read(self.send(method, path, body, headers))

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def metrics(self):
        """By name, without the prefix."""
        found = re.findall(r"^\w+:(\w+) (\S+)$", self.get("/metrics").text, re.MULTILINE)
        return {name: float(value) for name, value in found}

    def wait_for(self, **wanted):
        """Until /metrics shows these values; returns them all."""
        deadline = time.monotonic() + 60
        while not wanted.items() <= (now := self.metrics()).items():
            assert time.monotonic() < deadline, now
            time.sleep(0.005)
        return now


class Server(Client):
    def __init__(self, model, *flags):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        command = [sys.executable, "-m", "plait", "serve", str(model), "--port", "0", *map(str, flags)]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        with self.process.stdout:
            listening = re.search(r":(\d+)$", self.process.stdout.readline())
        assert listening, self.log
        super().__init__(int(listening[1]))

    @property
    def log(self):
        return self._log.read_text(encoding="utf-8")

    def stop(self):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
