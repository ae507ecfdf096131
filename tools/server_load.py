"""Measures how much 32 clients with the costliest requests delay short ones, under a cap on the server's memory.

It starts its own server on loopback, runs each kind of load for a few seconds, and stops the server. The exit status is
1 if the server died or failed a request, or if a delay or a refusal took over a second. It needs Linux.

    python3 tools/server_load.py target/release/ggmill smol.gguf --cap as
"""

import argparse
import http.client
import json
import multiprocessing
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
CLIENTS = 32
CAP_BYTES = 2 << 30
MAX_BODY = (8 << 20) - 1000
CAPS = {"as": resource.RLIMIT_AS, "data": resource.RLIMIT_DATA}
SYNTAXES = {"json": "<tool_call>", "tagged": "<tool_call><function=", "gemma": "<|tool_call>"}
# It writes the tools out but leaves them out of the prompt, so that the longest lists fit a small context.
TEMPLATE = (
    "{# SYNTAX #}{% set listed = tools | tojson %}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


@dataclass
class Request:
    """An HTTP request for a simulated client to send."""

    path: str
    body: bytes | None = None
    # A client that stalls stops halfway through its "upload", or never starts its "download".
    stalls: str = ""


def post(path: str, stalls: str = "", **members: object) -> Request:
    """Build a POST request whose JSON body has these members."""
    return Request(path, json.dumps(members, separators=(",", ":")).encode(), stalls)


def chat(**members: Any) -> Request:  # noqa: ANN401
    """Build a short chat request, with these members added or replaced."""
    usual: Json = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    return post(CHAT, **(usual | members))


def chat_with_schema(schema: Json) -> Request:
    """Build a chat request whose reply is constrained by a JSON Schema."""
    return chat(response_format={"type": "json_object", "schema": schema})


def optional_properties(count: int, prefix: str = "p") -> Json:
    """Return the schema of an object with `count` optional integer properties."""
    return {"type": "object", "properties": {f"{prefix}{n}": {"type": "integer"} for n in range(count)}}


def chain(length: int, branches: int = 1) -> Json:
    """Build a schema in which each definition is an array of the next, or an object with `branches` of the next."""
    definitions: Json = {f"d{length}": {"type": "null"}}
    for n in range(length):
        inner = {"$ref": f"#/$defs/d{n + 1}"}
        as_object = {"type": "object", "properties": {f"m{member}": inner for member in range(branches)}}
        definitions[f"d{n}"] = {"type": "array", "items": inner} if branches == 1 else as_object
    return {"$ref": "#/$defs/d0", "$defs": definitions}


def chat_with_tools(tools: int, properties: int) -> Request:
    """Build a chat request that offers `tools` functions, each with `properties` parameters."""
    kinds = [{"type": "string", "description": "What to look for. " * 4}, {"type": "integer"}, {"enum": ["a", "b"]}]
    parameters = {"properties": {f"p{n}": kinds[n % 3] for n in range(properties)}}
    functions = [{"type": "function", "function": {"name": f"f{n}", "parameters": parameters}} for n in range(tools)]
    return chat(tools=functions, tool_choice="required")


def loads() -> dict[str, Request]:
    """Return requests at the limits. Some are refused after the work, since their prompts exceed the context."""
    patterns = {f"p{n}": {"type": "string", "pattern": f"^(a|b)*a(a|b){{{n + 9}}}\\p{{L}}+$"} for n in range(40)}
    nested = json.loads('{"a":' * 100 + "0" + "}" * 100)
    scoring: Json = {"prompt": [[9] * 100] * 100, "echo": True, "logprobs": 100, "max_tokens": 0}
    return {
        "largest body": chat(messages=[{"role": "user", "content": text} for text in ["a" * MAX_BODY, "Hi"]]),
        "largest template": post("/apply-template", messages=[{"role": "user", "content": "a " * (MAX_BODY // 2)}]),
        "many messages": chat(messages=[{"role": "user", "content": "a"}] * 30_000),
        "tiny objects": chat(tools=[{"function": {"name": "f", "parameters": {"examples": [nested] * 320}}}]),
        "many ids": post("/detokenize", tokens=[99] * (1 << 20)),
        "pieces": post("/tokenize", content="1" * (1 << 20), with_pieces=True),
        "one long word": post("/tokenize", content="the" * ((1 << 20) // 3)),
        "many light bodies": post("/tokenize", content="the" * 5000, with_pieces=True),
        "deepest schema": chat_with_schema(chain(62)),
        "widest object": chat_with_schema(optional_properties(1000)),
        "widest union": chat_with_schema({"anyOf": [optional_properties(1000, prefix) for prefix in "abcd"]}),
        "largest schema": chat_with_schema(
            {"properties": {f"o{n}": optional_properties(1000, f"p{n}_") for n in range(5)}}
        ),
        "longest enum": chat_with_schema({"enum": [f"{n * 7919:x} and so on" for n in range(5000)]}),
        "patterns": chat_with_schema({"type": "object", "properties": patterns}),
        "ambiguous recursion": chat_with_schema(
            {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "minItems": 1}] * 64}
        ),
        "many tools": chat_with_tools(100, 20),
        "slow uploads": post("/tokenize", "upload", content="a" * MAX_BODY),
        "unread responses": post("/tokenize", "download", content="1" * (1 << 20), with_pieces=True),
        # This one takes all slots, so no chat is timed beside it.
        "logprobs": post("/v1/completions", **scoring),
    }


def beyond_limits() -> dict[str, Request]:
    """Return requests that exceed the server's limits and must be refused, by name."""
    return {
        "10,000 definitions": chat_with_schema(chain(10_000)),
        "10,000 properties": chat_with_schema(optional_properties(10_000)),
        "doubling references": chat_with_schema(chain(30, branches=2)),
        "multiplied options": chat_with_schema(
            optional_properties(1000) | {"anyOf": [{"required": [f"p{n}"]} for n in range(1000)]}
        ),
        "8 MiB of objects": chat(metadata=[{}] * (MAX_BODY // 3)),
        "8 MiB of numbers": post("/detokenize", tokens=[1] * (MAX_BODY // 2)),
        "2 MiB to tokenize": post("/tokenize", content="a" * (2 << 20)),
    }


def send(port: int, request: Request, deadline: float) -> str:
    """Returns the status, or "left" if the client was still waiting at the deadline and hung up."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=max(deadline - time.monotonic(), 0.01))
    body = request.body or b""
    try:
        sent = body[: len(body) // 2] if request.stalls == "upload" else request.body
        connection.request("POST" if body else "GET", request.path, sent, {"Content-Length": str(len(body))})
        if request.stalls:
            time.sleep(max(deadline - time.monotonic(), 0))
            return "left"
        response = connection.getresponse()
        while response.read(1 << 20):
            if time.monotonic() > deadline:
                return "left"
        return str(response.status)
    except TimeoutError:
        return "left"
    except (OSError, http.client.HTTPException):
        return "broken"
    finally:
        connection.close()


def crowd(port: int, requests: list[Request], deadline: float) -> Counter[str]:
    """Send the requests from CLIENTS threads until the deadline, and count the outcomes."""

    def client(index: int) -> list[str]:
        outcomes: list[str] = []
        while time.monotonic() < deadline and "broken" not in outcomes:
            outcomes.append(send(port, requests[index % len(requests)], deadline))
        return outcomes

    with ThreadPoolExecutor(CLIENTS) as threads:
        return Counter(outcome for outcomes in threads.map(client, range(CLIENTS)) for outcome in outcomes)


def timed(port: int, request: Request, expected: str) -> float:
    """Return the seconds that a request takes, or infinity if it does not get the expected status."""
    start = time.monotonic()
    return time.monotonic() - start if send(port, request, start + 20) == expected else float("inf")


def measure(port: int, seconds: float, only: str) -> bool:
    """Time short requests while idle and under each load, and return whether all stayed within bounds."""
    probes = {"health": Request("/health"), "tokenize": post("/tokenize", content="Hello"), "chat": chat()}
    timed(port, chat_with_schema({"type": "null"}), "200")
    idle = {name: min(timed(port, probe, "200") for _ in range(3)) for name, probe in probes.items()}
    print("idle:", ", ".join(f"{name} {latency:.3f} s" for name, latency in idle.items()))
    is_good = True
    for name, request in beyond_limits().items():
        latency = timed(port, request, "400")
        print(f"refusal of {name}: {latency:.3f} s")
        is_good &= latency < 1
    print(f"{'worst latency in s':20}" + "".join(f"{name:>10}" for name in probes) + "  the crowd's outcomes")
    crowds = {name: [request] for name, request in loads().items()}
    crowds["mixed"] = [requests[0] for name, requests in crowds.items() if name != "logprobs"]
    # The crowd has a process of its own, so that its threads do not delay the probes in this one.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        for name, requests in crowds.items():
            if only not in name:
                continue
            deadline = time.monotonic() + seconds
            running = process.submit(crowd, port, requests, deadline)
            worst = {probe: 0.0 for probe in probes if (name, probe) != ("logprobs", "chat")}
            while time.monotonic() < deadline:
                for probe in worst:
                    worst[probe] = max(worst[probe], timed(port, probes[probe], "200"))
                time.sleep(0.05)
            outcomes = running.result()
            latencies = "".join(f"{worst[probe]:10.3f}" if probe in worst else " " * 10 for probe in probes)
            print(f"{name:20}{latencies}  {dict(outcomes)}", flush=True)
            is_good &= all(latency - idle[probe] < 1 for probe, latency in worst.items())
            is_good &= not outcomes["broken"] and not outcomes["500"]
    return is_good


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--cap", choices=CAPS, default="as", help="the resource that is held to 2 GiB")
    parser.add_argument("--seconds", type=float, default=5, help="for each kind of load")
    parser.add_argument("--context", type=int, default=256, help="of each of the 33 slots, so that one is always free")
    parser.add_argument("--syntax", choices=SYNTAXES, default="json", help="of tool calls")
    parser.add_argument("--only", default="", help="run only the loads whose names contain this")
    options = parser.parse_args()

    def cap() -> None:
        resource.setrlimit(CAPS[options.cap], (CAP_BYTES, CAP_BYTES))

    with tempfile.TemporaryDirectory() as folder:
        template = Path(folder, "template.jinja")
        template.write_text(TEMPLATE.replace("SYNTAX", SYNTAXES[options.syntax]))
        slots = CLIENTS + 1
        command = [options.binary, "serve", "-m", options.model, "--host", "127.0.0.1", "--port", 0]
        command += ["-np", slots, "-c", slots * options.context, "--chat-template-file", template]
        with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, preexec_fn=cap) as server:
            assert server.stderr
            try:
                said = ""
                while not (address := re.search(r"http://127\.0\.0\.1:(\d+)", said)):
                    line = server.stderr.readline()
                    if not line:
                        sys.exit(f"the server did not start: {said}")
                    said += line
                is_good = measure(int(address[1]), options.seconds, options.only)
                if server.poll() is not None:
                    sys.exit(f"the server died: {server.stderr.read()}")
                status = Path(f"/proc/{server.pid}/status").read_text()
                for name, figure in [("resident memory", "VmHWM"), ("address space", "VmPeak")]:
                    kibibytes = re.findall(rf"{figure}:\s+(\d+)", status)[0]
                    print(f"peak {name}: {int(kibibytes) >> 10} MiB")
            finally:
                server.kill()
    print("passed" if is_good else "failed")
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
