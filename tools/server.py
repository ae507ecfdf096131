"""Try `ggmill serve` with real clients and models, and print the figures of docs/server.md: `make server`.

Usage: server.py [PART]...
"""

import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai
import pydantic

from bench import THREADS, medians, our_speed
from common import BUILT_IN_TEXT, GGMILL, WORK, print_header, print_row, quantized, run, smol
from serving import Json, Server, chat_request, serving

CHAT = "/v1/chat/completions"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    ("Flour is made by grinding", ["wheat", "granite", "water from the river"]),
    ("The capital of Norway is", ["Oslo", "Tromsø", "a kind of cheese"]),
    ("In Python, a function is defined with", ["def", "the word banana", "func"]),
    ("Two and two make", ["four", "twenty-two thousand", "五"]),
]


Town = pydantic.create_model("Town", name=str, inhabitants=int, is_capital=bool)


def tool_round_trip(client: Any) -> None:  # noqa: ANN401
    """Check a weather tool call through the `openai` client."""
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "The weather in a city now", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    request = chat_request("What is the weather in Oslo?", model="", temperature=0, tools=tools)
    message = client.chat.completions.create(**request).choices[0].message
    with client.chat.completions.stream(
        **{**request, "tools": [{**tools[0], "function": {**function, "strict": True}}]}
    ) as stream:
        streamed = stream.get_final_completion().choices[0].message
    for call in [message.tool_calls[0], streamed.tool_calls[0]]:
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    request["messages"] += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "17 °C"}]
    answer = client.chat.completions.create(**request).choices[0].message.content
    assert "17" in answer, answer
    print(f"After its tool call, the model says: {answer}")


def client() -> None:
    """Check the server with the `openai` package, on a model that was trained to call tools."""
    model = WORK / "granite-350m-Q8_0.gguf"
    if not model.exists():
        run(GGMILL, "quantize", "ibm-granite/granite-4.0-350m", model, "Q8_0")
    with serving(model, "--api-key", "key") as server:
        client: Any = openai.OpenAI(base_url=server.url, api_key="key", max_retries=0)
        assert client.models.retrieve(client.models.list().data[0].id).id == model.name

        def whole_and_streamed(**request: object) -> Any:  # noqa: ANN401
            choice = client.chat.completions.create(**request).choices[0]
            chunks = client.chat.completions.create(**request, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
            return choice

        request = chat_request("Repeat exactly: 🦊 und 🦉 im Wald, 鬱蒼.", model="", temperature=0, max_tokens=40)
        choice = whole_and_streamed(**request, logprobs=True, top_logprobs=3)
        text, entries = choice.message.content, choice.logprobs.content
        assert "🦊 und 🦉" in text and b"".join(bytes(entry.bytes) for entry in entries).decode() == text, text
        assert any(entry.token.startswith("bytes:") for entry in entries), "no character straddles tokens"
        assert all(entry.logprob == entry.top_logprobs[0].logprob for entry in entries)
        assert whole_and_streamed(**request, stop="nd 🦉").message.content == text.split("nd 🦉")[0]

        town = client.chat.completions.parse(**chat_request("Describe Bergen.", model="", seed=1), response_format=Town)
        print(f"Under a schema: {town.choices[0].message.parsed!r}")
        tool_round_trip(client)

        for key, settings, expected in [
            ("wrong", {}, (openai.AuthenticationError, None)),
            ("key", {"top_p": 2}, (openai.BadRequestError, "top_p")),
            ("key", {"top_p": 2, "stream": True}, (openai.BadRequestError, "top_p")),
        ]:
            try:
                client.with_options(api_key=key).chat.completions.create(**request, **settings)
                raise AssertionError(f"{settings} was accepted")
            except openai.APIStatusError as error:
                assert (type(error), error.param) == expected
    print(f"openai {openai.__version__}: all is as expected")


def harness() -> None:
    """Compare lm-evaluation-harness's results through the server with its results on transformers."""
    model = quantized(smol("135M"), "F32")
    with tempfile.TemporaryDirectory() as scratch, serving(model) as server:
        folder = Path(scratch)
        rows = [json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS]
        (folder / "rows.jsonl").write_text("\n".join(rows))
        task = {
            "task": "local", "output_type": "multiple_choice", "test_split": "test", "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
            "doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        }  # fmt: skip
        (folder / "local.yaml").write_text(json.dumps(task))

        def likelihoods(kind: str, settings: str) -> list[float]:
            tasks = ["--tasks", "local", "--include_path", folder, "--log_samples", "--output_path", folder / kind]
            run(sys.executable, "-m", "lm_eval", "--model", kind, "--model_args", settings, "--device", "cpu", *tasks)
            samples = next((folder / kind).rglob("samples_*.jsonl")).read_text().splitlines()
            return [float(score) for sample in samples for score, _ in json.loads(sample)["filtered_resps"]]

        ours = likelihoods("local-completions", f"model={SMALL},base_url={server.url}/completions")
        expected = likelihoods("hf", f"pretrained={SMALL},dtype=float32")
    worst = max(abs(own / other - 1) for own, other in zip(ours, expected, strict=True))
    print(f"{len(ours)} log-likelihoods differ from transformers' by at most {worst:.3%}")
    assert worst < 0.005


def long_context() -> None:
    """Run the usual comparison of small models. SmolLM2 cannot think, so its template is made to open a thought."""
    template = WORK / "thinking.jinja"
    model = quantized(smol("135M"), "Q4_0")
    source = run(GGMILL, "inspect", model, "--key", "tokenizer.chat_template").rstrip()
    template.write_text(source + r"{{ '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' }}")
    flags = ["-c", 16384, "-np", 1, "--chat-template-file", template, "--reasoning-budget", 100]
    with serving(model, *flags) as server:
        tokens = server.ok("/tokenize", {"content": BUILT_IN_TEXT.read_text() * 8})["tokens"][:16000]
        text = server.ok("/detokenize", {"tokens": tokens})["content"]
        request = chat_request(
            text, temperature=1, top_p=0.95, min_p=0, top_k=0, seed=1, max_tokens=4096, ignore_eos=True
        )
        print_header("Thinking", "Prompt", "Cached", "Written", "Characters of thought", "Ending", "Peak memory")
        for thinks in [True, False]:
            reply = server.ok(CHAT, {**request, "chat_template_kwargs": {"enable_thinking": thinks}})
            usage, choice = reply["usage"], reply["choices"][0]
            thought = len(choice["message"].get("reasoning_content", ""))
            assert (thought > 0) == thinks and choice["message"]["content"]
            counts = usage["prompt_tokens"], reply["timings"]["cache_n"], usage["completion_tokens"], thought
            print_row(thinks, *counts, choice["finish_reason"], f"{server.mebibytes('VmHWM'):.0f} MiB")


def content_of(body: str, is_streamed: bool) -> str:
    """Extract the reply's text from a chat completion's body, streamed or not."""
    if not is_streamed:
        return str(json.loads(body)["choices"][0]["message"]["content"])
    chunks = [json.loads(line.removeprefix("data: ")) for line in body.splitlines() if line.startswith("data: {")]
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def send_random_request(server: Server, cases: list[tuple[Json, str]], seed: int) -> str:
    """Send one randomly chosen request, which may be valid, malformed or abandoned, and check the outcome."""
    chance = random.Random(seed)
    request, expected = chance.choice(cases)
    kind = chance.choice(["whole", "streamed"] * 3 + ["hung up", "malformed", "wrong field"])
    request = {**request, "stream": kind == "streamed" or (kind == "hung up" and chance.random() < 0.5)}
    if kind == "hung up":
        connection = server.send(CHAT, {**request, "max_tokens": -1, "ignore_eos": True})
        time.sleep(chance.uniform(0, 2))
        connection.close()
    elif kind in ("whole", "streamed"):
        status, body = server.post(CHAT, request)
        assert (status, content_of(body, request["stream"])) == (200, expected), (request, body)
    else:
        cut = json.dumps(request).encode()[: chance.randrange(40)]
        status, body = server.post(CHAT, cut if kind == "malformed" else {**request, "top_k": "many"})
        assert status == 400 and json.loads(body)["error"]["message"], body
    return kind


def crowd() -> None:
    """Send 1,000 requests from 32 clients. Each reply must be the one that its request got alone."""
    lines = [line[:120] for line in BUILT_IN_TEXT.read_text().splitlines() if line][:24]
    kinds: list[Json] = [{"temperature": 0}, {"seed": 1}, {"seed": 2, "response_format": {"type": "json_object"}}]
    requests = [chat_request(line, max_tokens=12, **kinds[index % 3]) for index, line in enumerate(lines)]
    with serving(quantized(smol("135M"), "Q4_0"), "-np", 8, "-c", 2048) as server, ThreadPoolExecutor(32) as clients:
        cases = [(request, content_of(server.post(CHAT, request)[1], False)) for request in requests]
        done: Counter[str] = Counter()
        for first in range(0, 1000, 200):
            done.update(clients.map(lambda seed: send_random_request(server, cases, seed), range(first, first + 200)))
            print(f"After {first + 200} requests: {server.mebibytes('VmRSS'):.1f} MiB")
        print(dict(done))


def speed() -> None:
    """Print the server's decode throughput with concurrent clients."""
    model = quantized(smol("360M"), "Q4_0")
    with serving(model, "-np", 8, "-t", THREADS) as server, ThreadPoolExecutor(8) as clients:

        def tokens_a_second(count: int) -> list[float]:
            """Measure the total throughput of `count` clients by their own clock, with the default sampling."""
            request = {"prompt": "The", "max_tokens": 128, "ignore_eos": True, "stream": True}
            began = time.perf_counter()
            statuses = clients.map(lambda _: server.post("/v1/completions", request)[0], range(count))
            assert set(statuses) == {200}
            return [128 * count / (time.perf_counter() - began)]

        def first_token(request: Json) -> float:
            began = time.perf_counter()
            server.ok(CHAT, request)
            return time.perf_counter() - began

        measurements = [lambda: our_speed(model, "-p", 0), lambda: tokens_a_second(1), lambda: tokens_a_second(8)]
        [bench], [one], [eight] = medians(5, *measurements)
        tokens = server.ok("/tokenize", {"content": BUILT_IN_TEXT.read_text()})["tokens"][:1970]
        request = chat_request(server.ok("/detokenize", {"tokens": tokens})["content"], max_tokens=1)
        times = [(first_token({**request, "cache_prompt": False}), first_token(request)) for _ in range(3)]
    cold, warm = map(statistics.median, zip(*times, strict=True))
    print_header("Measure", "Figures", "Ratio")
    print_row("One client's tokens a second, over `ggmill bench`", f"{one:.1f}; {bench:.1f}", f"{one / bench:.2f}")
    print_row("Eight clients together, over one", f"{eight:.1f}; {one:.1f}", f"{eight / one:.2f}")
    label = "Time to the first token of a repeated 2,000-token prompt, over the first time"
    print_row(label, f"{warm:.3f} s; {cold:.2f} s", f"{warm / cold:.3f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (client, harness, long_context, crowd, speed)}
    for name in sys.argv[1:] or parts:
        parts[name]()
