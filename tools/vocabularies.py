"""Vocabularies and text that show every cut a pre-tokenizer makes, and llama.cpp's token ids for them.

Run alone, this compares ggmill with llama.cpp on a long text. golden.py keeps a short one.
"""

import json
import random
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path

import gguf
import llama_cpp

from common import BUILT_IN_TEXT, GGMILL, run

PRE_TOKENIZERS = ["gpt-2", "smollm", "starcoder", "qwen2", "llama-bpe", "minicpm5", "spark2_5", "tekken"]
PRE_TOKENIZERS += ["qwen35", "gpt-4o", "dbrx", "smaug-bpe", "refact", "lfm2"]
PRE_TOKENIZERS += ["deepseek-llm", "deepseek-coder", "falcon", "mpt"]
FRAGMENTS = [
    "the", "The", "HTTPServer", "camelCase", "ÉcoleÉté", "naïve", "e\u0301", "Straße", "Привет", "мирОК", "ελλάδα", "ſ",
    "中文", "日本語", "カタカナ", "ひらがな", "한국어", "हिन्दी", "عربي", "ไทย", "🙂", "👩\u200d🚀", "½", "٣٤", "Ⅷ",
    "7", "42", "1234567", "3.14", "'s", "'LL", "'ve", "'T", "’s", "'",
    ".", ",", "!?", "...", "//", "/", "=>", "_", "$", "€", "▁",
    " ", " ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\n\n\n", "\r", " \n",
    "\u00a0", "\u3000", "\u2028", "\x0b", "\x85",
    "<s>", "<think>", "<th",
]  # fmt: skip
SPECIALS = [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("<think>", 4)]


def mixed_text(fragments: int, seed: int) -> str:
    """Return a text of randomly chosen FRAGMENTS."""
    return "".join(random.Random(seed).choices(FRAGMENTS, k=fragments))


def learn_merges(symbols: list[str], count: int) -> list[tuple[str, str]]:
    """Learn BPE merges with no pre-tokenization, so that they reach across wherever a pre-tokenizer might cut."""
    merges: list[tuple[str, str]] = []
    while len(merges) < count:
        for pair, _ in Counter(pairwise(symbols)).most_common(20):
            if any(text[:2] in "".join(pair) for text, _ in SPECIALS):
                continue
            merges.append(pair)
            joined: list[str] = []
            for symbol in symbols:
                if joined and (joined[-1], symbol) == pair:
                    joined[-1] += symbol
                else:
                    joined.append(symbol)
            symbols = joined
    return list(dict.fromkeys(merges))


def write_vocabulary(path: Path, scheme: str) -> None:
    """`scheme` is llama, gemma4, or a pre-tokenizer of the gpt2 model."""
    text, model = mixed_text(12000, 1).replace("<", ""), "gpt2" if scheme in PRE_TOKENIZERS else scheme
    if model == "gpt2":
        alphabet = gguf.vocab.bytes_to_unicode()
        tokens, symbols = dict.fromkeys(alphabet.values(), 1), [alphabet[byte] for byte in text.encode()]
    else:
        symbols = [symbol for symbol in text.replace(" ", "▁") if ord(symbol) < 0xAC00]
        tokens = {f"<0x{byte:02X}>": 6 for byte in range(256)} | dict.fromkeys(symbols, 1)
    merges = learn_merges(symbols, 900)
    tokens = dict(SPECIALS) | tokens | dict.fromkeys(map("".join, merges), 1)

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(model)
    if model == "gpt2":
        writer.add_tokenizer_pre(scheme)
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    if model == "llama":
        writer.add_token_scores([-float(index // 3) for index in range(len(tokens))])
    else:
        # Some tokens then have no merge, and show whether whole pieces are tried first.
        writer.add_token_merges([" ".join(pair) for index, pair in enumerate(merges) if index % 11])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def peer_ids(path: Path, text: str) -> list[int]:
    """Tokenize `text` with llama.cpp, using the vocabulary of the GGUF at `path`."""
    settings = llama_cpp.llama_model_default_params()
    settings.vocab_only = True
    model = llama_cpp._internals.LlamaModel(path_model=str(path), params=settings, verbose=False)
    return list(model.tokenize(text.encode(), add_bos=False, special=True))


def main() -> None:
    # ggmill reads a file's CRLF as a plain line end, so the text has none.
    text = (mixed_text(60000, 2) + BUILT_IN_TEXT.read_text()).replace("\r\n", "\r \n")
    with tempfile.TemporaryDirectory() as scratch:
        model, file = Path(scratch) / "vocabulary.gguf", Path(scratch) / "text"
        file.write_bytes(text.encode())
        for scheme in [*PRE_TOKENIZERS, "llama", "gemma4"]:
            write_vocabulary(model, scheme)
            expected, found = (
                peer_ids(model, text),
                json.loads(run(GGMILL, "tokenize", "-m", model, "-f", file, "--ids", "--no-bos")),
            )
            print(f"{scheme}: {len(expected)} tokens, {'the same' if found == expected else 'DIFFERENT'}")


if __name__ == "__main__":
    main()
