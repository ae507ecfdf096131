"""Helpers that start `ggmill serve` or llama-server, and send it HTTP requests."""

import http.client
import json
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common import GGMILL, llama

Json = dict[str, Any]


class Server:
    """A running server, with methods that send it HTTP requests."""

    def __init__(self, pid: int, port: int) -> None:
        self.pid = pid
        self.port = port
        self.url = f"http://127.0.0.1:{port}/v1"

    def send(self, path: str, body: Json | bytes) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
        return connection

    def post(self, path: str, body: Json | bytes) -> tuple[int, str]:
        connection = self.send(path, body)
        response = connection.getresponse()
        answer = response.status, response.read().decode()
        connection.close()
        return answer

    def ok(self, path: str, body: Json) -> Json:
        status, text = self.post(path, body)
        assert status == 200, text
        return dict(json.loads(text))

    def get(self, path: str) -> Json:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self.port}{path}") as response:
            return dict(json.load(response))

    def is_ready(self) -> bool:
        try:
            return bool(self.get("/health")["status"] == "ok")
        except OSError:
            return False

    def mebibytes(self, figure: str) -> float:
        return int(re.findall(rf"{figure}:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1024


@contextmanager
def serving(model: Path, *flags: object) -> Iterator[Server]:
    """Run `ggmill serve` on a free port for the duration of a `with` block."""
    command = [GGMILL, "serve", "-m", model, "--port", 0, *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as child:
        try:
            assert child.stderr
            ports = (found[1] for line in child.stderr if (found := re.search(r"http://\S+:(\d+)", line)))
            yield Server(child.pid, int(next(ports)))
        finally:
            child.terminate()


def chat_request(question: str, **settings: object) -> Json:
    """Build a chat request with one user message."""
    return {"messages": [{"role": "user", "content": question}], **settings}


@contextmanager
def serving_by_peer(model: Path, *flags: object) -> Iterator[Server]:
    """Run llama-server on a free port for the duration of a `with` block."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [llama("server"), "-m", model, "--port", port, "--no-warmup", *flags]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(list(map(str, command)), stderr=log) as child:
        try:
            server = Server(child.pid, port)
            while not server.is_ready():
                if child.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"llama-server did not load {model}:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield server
        finally:
            child.terminate()
