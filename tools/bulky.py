"""Write very large tokenizers and importance matrices, with which bench.py measures peak memory."""

import json
import struct
from itertools import chain, islice, product
from pathlib import Path

# Two bytes each in UTF-8, so that most tokens have eight.
LETTERS = "абвгдежзийклмнопрстуфхц"


def grow_tokenizer(path: Path, size: int) -> None:
    """Fill a tokenizer.json up to `size` tokens, with two merges for each, laid out as transformers writes it."""
    tokenizer = json.loads(path.read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    spellings = chain.from_iterable(product(LETTERS, repeat=length) for length in range(1, 5))
    for word in map("".join, islice(spellings, size - len(vocabulary))):
        vocabulary[word] = len(vocabulary)
        merges += [[word[:cut], word[cut:]] for cut in range(1, min(len(word), 3))]
    path.write_text(json.dumps(tokenizer, indent=2, ensure_ascii=False))


def write_imatrix(path: Path, columns: dict[str, int]) -> None:
    """Write an importance matrix in llama.cpp's older format, with equal importance for all columns."""
    with path.open("wb") as file:
        file.write(struct.pack("<I", len(columns)))
        for name, count in columns.items():
            file.write(struct.pack(f"<I{len(name)}sII", len(name), name.encode(), 1, count))
            file.write(struct.pack("<f", 1) * count)
