"""Time llama.cpp as `ggmill bench` times ggmill: peer_speed.py MODEL PROMPT GENERATED THREADS DEEP

Prints the tokens per second of the prompt and of generation. With DEEP set to 1, generation follows the prompt;
with 0 it starts from an empty cache.
"""

import json
import sys
import time

import llama_cpp


def main() -> None:
    prompt, generated, threads, deep = map(int, sys.argv[2:])
    model = llama_cpp.Llama(
        sys.argv[1],
        n_ctx=prompt + generated,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=True,
        verbose=False,
    )

    def speed(count: int, batch: int, fresh: bool) -> float:
        if fresh:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), True)
        began = time.perf_counter()
        for first in range(0, count, batch):
            ids = [(index * 7919 + 5) % model.n_vocab() for index in range(first, min(first + batch, count))]
            tokens = (llama_cpp.llama_token * len(ids))(*ids)
            if llama_cpp.llama_decode(model.ctx, llama_cpp.llama_batch_get_one(tokens, len(ids))):
                raise RuntimeError("llama.cpp could not decode")
        return count / (time.perf_counter() - began)

    speed(min(prompt, 128), 512, True)  # Brings the weights into memory.
    print(json.dumps([speed(prompt, 512, True), speed(generated, 1, not deep)]))


if __name__ == "__main__":
    main()
