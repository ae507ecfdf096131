"""Time the forward passes of llama-perplexity: peer_scoring.py MODEL CHUNKS THREADS

Prints the seconds for so many chunks of 512 tokens, with logits for the second half of each.
"""

import sys
import time

import llama_cpp


def main() -> None:
    chunks, threads = map(int, sys.argv[2:])
    began = time.perf_counter()
    model = llama_cpp.Llama(sys.argv[1], n_ctx=512, n_threads_batch=threads, flash_attn=True, verbose=False)
    batch = llama_cpp.llama_batch_init(512, 0, 1)
    batch.n_tokens = 512
    for index in range(512):
        batch.token[index] = (index * 7919 + 5) % model.n_vocab()
        batch.pos[index] = index
        batch.n_seq_id[index] = 1
        batch.seq_id[index][0] = 0
        batch.logits[index] = index >= 256
    for _ in range(chunks):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), True)
        if llama_cpp.llama_decode(model.ctx, batch):
            raise RuntimeError("llama.cpp could not decode")
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main()
