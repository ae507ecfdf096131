"""Rewrite the codebooks of IQ1, IQ2 and IQ3 in kernels/src/formats/codebooks. Needs the gguf package.

They are facts of ggml's formats. Each entry is found by decoding a block that names it and is otherwise plain.
"""

import textwrap

import gguf
import numpy as np

from common import ROOT

FOLDER = ROOT / "kernels/src/formats/codebooks"
# For each type: its entries, the numbers in one, and the byte of a block that has the first index's high bits.
CODEBOOKS = {
    "IQ2_XXS": (256, 8, 3),
    "IQ2_XS": (512, 8, 3),
    "IQ2_S": (1024, 8, 66),
    "IQ3_XXS": (256, 4, 3),
    "IQ3_S": (512, 4, 66),
    "IQ1_S": (2048, 8, 34),
}


def entries(name: str) -> list[str]:
    """Return a type's codebook entries as strings of digits, where each digit counts levels from the lowest."""
    count, length, high_byte = CODEBOOKS[name]
    kind = gguf.GGMLQuantizationType[name]
    blocks = np.zeros((count, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    blocks[:, :2] = np.frombuffer(np.float16(1).tobytes(), dtype=np.uint8)
    blocks[:, high_byte], blocks[:, 2] = np.divmod(np.arange(count), 256)
    numbers = gguf.quants.dequantize(blocks, kind)[:, :length]
    return ["".join(map(str, digits)) for digits in np.searchsorted(np.unique(numbers), numbers)]


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for name in CODEBOOKS:
        (FOLDER / f"{name.lower()}.txt").write_text(textwrap.fill(" ".join(entries(name)), 144) + "\n")


if __name__ == "__main__":
    main()
