"""Time the embedding of 1,000 sentences in Q8_0 against llama.cpp and ONNX Runtime: `make embedding-speed`.

Usage: embedding_speed.py [PROSE]

ggmill's time is that of the whole command, which loads the model, tokenizes and prints JSON. The peers' is only that of
their forward passes, with the batch size that suits each best.
"""

import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import llama_cpp
import numpy
import onnxruntime
from huggingface_hub import hf_hub_download

from common import GGMILL, WORK, converted, cost, print_header, print_row, quantized

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_COPY = "Xenova/all-MiniLM-L6-v2"
SENTENCES, ROUNDS = 1000, 5
THREADS = os.cpu_count() or 1
Timer = Callable[[], float]


def llama_timer(model: Path, texts: list[list[int]], batch_tokens: int) -> Timer:
    """Return a function that gives llama.cpp's seconds for all texts, in batches of at most `batch_tokens`."""
    loaded = llama_cpp.llama_model_load_from_file(bytes(model), llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = settings.n_batch = settings.n_ubatch = batch_tokens
    settings.n_threads = settings.n_threads_batch = THREADS
    settings.n_seq_max, settings.kv_unified, settings.embeddings = 64, True, True
    context = llama_cpp.llama_init_from_model(loaded, settings)
    batches = [llama_cpp.llama_batch_init(batch_tokens, 0, 1)]
    batches[0].n_tokens = sequence = 0
    for ids in texts:
        if batches[-1].n_tokens + len(ids) > batch_tokens:
            batches.append(llama_cpp.llama_batch_init(batch_tokens, 0, 1))
            batches[-1].n_tokens = sequence = 0
        batch = batches[-1]
        for position, token in enumerate(ids):
            at = batch.n_tokens
            batch.token[at], batch.pos[at], batch.logits[at] = token, position, True
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
            batch.n_tokens += 1
        sequence += 1

    def timed() -> float:
        began = time.perf_counter()
        for batch in batches:
            assert llama_cpp.llama_encode(context, batch) == 0
        return time.perf_counter() - began

    return timed


def onnx_timer(texts: list[list[int]], batch_size: int) -> Timer:
    """Return the same for ONNX Runtime's int8 model. The texts are sorted by length, so that few need padding."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_COPY, "onnx/model_quantized.onnx"), settings)
    by_length = sorted(texts, key=len)
    batches = []
    for start in range(0, len(texts), batch_size):
        rows = by_length[start : start + batch_size]
        ids = numpy.array([row + [0] * (len(rows[-1]) - len(row)) for row in rows])
        batches.append({"input_ids": ids, "attention_mask": numpy.minimum(ids, 1), "token_type_ids": 0 * ids})

    def timed() -> float:
        began = time.perf_counter()
        for batch in batches:
            session.run(None, batch)
        return time.perf_counter() - began

    return timed


def main() -> None:
    prose = Path(sys.argv[1] if len(sys.argv) > 1 else "wiki.test.raw").read_text()
    sentences = [text.strip() for text in re.split(r"(?<= \.) |\n", prose) if 30 < len(text) < 300][:SENTENCES]
    model = quantized(converted(MODEL, "MiniLM"), "Q8_0")
    file = WORK / "sentences.txt"
    file.write_text("\n".join(sentences))
    tokenizer = llama_cpp.Llama(str(model), vocab_only=True, verbose=False)
    texts = [tokenizer.tokenize(text.encode()) for text in sentences]

    timers: dict[str, Timer] = {
        "ggmill": lambda: cost(GGMILL, "embed", "-m", model, "-f", file, "-t", THREADS, "--json")[0],
        "llama.cpp": min((llama_timer(model, texts, size) for size in [128, 256, 512]), key=lambda timer: timer()),
        "ONNX Runtime, int8": min((onnx_timer(texts, size) for size in [4, 16, 32]), key=lambda timer: timer()),
    }
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    print_header(f"{len(texts)} sentences, {sum(map(len, texts))} tokens", "Seconds", "Over ggmill's")
    for name in timers:
        ratio = statistics.median(times[name] / times["ggmill"] for times in rounds)
        print_row(name, f"{statistics.median(times[name] for times in rounds):.2f}", f"{ratio:.2f}")


if __name__ == "__main__":
    main()
