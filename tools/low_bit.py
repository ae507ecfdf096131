"""Compare how ggmill and llama.cpp run each low-bit type, in blocks that llama-quantize wrote: `make low-bit`.

Usage: low_bit.py [--rounds N] [TYPE]...
"""

import argparse
import json
import re
import tempfile
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from bench import medians, one_layer_model, our_speed, peer_speed
from common import BUILT_IN_TEXT, GGMILL, WORK, llama, peer_perplexity, print_header, print_row, run, smol

TYPES = "IQ4_XS Q3_K Q2_K TQ1_0 MXFP4 NVFP4 IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_S IQ1_M Q1_0".split()
# Of SmolLM2-135M, only these matrices have rows that 256 divides. llama-quantize takes seconds for each of them.
CHANGED = r"blk\.1[2-7]\.ffn_down"
LAYERS = 6
GENERATED = 32


def peer_file(kind: str) -> Path:
    """Return SmolLM2-135M as llama-quantize writes it with the CHANGED matrices in `kind` and a Q8_0 base."""
    original, imatrix, output = smol("135M"), WORK / "smol-135M-imatrix.gguf", WORK / f"smol-135M-partly-{kind}.gguf"
    if not imatrix.exists():
        run(GGMILL, "imatrix", "-m", original, "-f", BUILT_IN_TEXT, "--chunks", 1, "-o", imatrix)
    if not output.exists():
        run(llama("quantize"), "--imatrix", imatrix, "--tensor-type", f"{CHANGED}={kind}", original, output, "Q8_0")
    return output


def write_large(small: Path, output: Path) -> None:
    """Write layers of SmolLM2-1.7B's shape, too large for a CPU cache, by repeating the blocks of `small`."""
    blocks = next(tensor for tensor in gguf.GGUFReader(small).tensors if re.match(CHANGED, tensor.name))
    weights, size = gguf.GGML_QUANT_SIZES[blocks.tensor_type]
    one_layer = gguf.GGUFReader(one_layer_model())
    writer = gguf.GGUFWriter(output, "llama")
    for key, field in one_layer.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            value = LAYERS if key == "llama.block_count" else field.contents()
            writer.add_key_value(key, value, field.types[0], field.types[-1])
    for tensor in one_layer.tensors:
        is_in_layer = tensor.name.startswith("blk.")
        data, kind = tensor.data, None
        if is_in_layer and data.ndim == 2:
            data, kind = np.resize(blocks.data, (len(data), data.shape[1] // weights * size)), blocks.tensor_type
        for layer in range(LAYERS if is_in_layer else 1):
            writer.add_tensor(tensor.name.replace("blk.0", f"blk.{layer}"), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def compare(scratch: Path, kind: str, rounds: int) -> None:
    """Print one type's perplexity and decode speed in ggmill and in llama.cpp."""
    small, large = peer_file(kind), scratch / "large.gguf"
    scoring = ["-m", small, "-f", BUILT_IN_TEXT, "--chunks", 3]
    expected = peer_perplexity(*scoring)
    found = json.loads(run(GGMILL, "perplexity", *scoring, "--json"))["perplexity"]

    write_large(small, large)
    ours = partial(our_speed, large, "-p", 0, "-n", GENERATED)
    [_, peers], [own] = medians(rounds, partial(peer_speed, large, 1, GENERATED), ours)
    print_row(kind, f"{100 * (found / expected - 1):+.2f}%", f"{own:.1f} against {peers:.1f}: {own / peers:.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("types", nargs="*", metavar="TYPE", help=", ".join(TYPES))
    arguments = parser.parse_args()
    print_header("Type", "Perplexity", "Generation, tokens/s")
    for kind in arguments.types or TYPES:
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch), kind, arguments.rounds)


if __name__ == "__main__":
    main()
