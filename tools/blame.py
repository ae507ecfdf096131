"""Measure `blame` and `mend`, and print the tables of docs/blame.md: `make blame`.

Usage: blame.py [--prose FILE] [ranks] [gains]
"""

import argparse
import json
import random
import re
import statistics
import time
from pathlib import Path
from typing import Any

from common import GGMILL, converted, cost, print_header, print_row, quantized, run, smol
from quality import OTHER_MODELS, derived_path, peer_file, text_divergences, texts

# The ten highest estimates are checked, with this many of the others.
RANDOM_TENSORS = 20
CHUNKS = 8


def originals() -> dict[str, Path]:
    """Return the F16 models by their names in the tables."""
    return {"SmolLM2-360M": smol("360M"), "Granite 4.0 350M": converted(OTHER_MODELS["granite"], "granite")}


def report(*command: object) -> dict[str, Any]:
    """Run a ggmill command, and return its JSON."""
    found, _ = json.JSONDecoder().raw_decode(run(GGMILL, *command, "--json"))
    return dict(found)


def ranks(values: list[float]) -> list[int]:
    """Return each value's place among them."""
    return [sorted(values).index(value) for value in values]


def compare_ranks(name: str, original: Path, kind: str, prose: Path) -> None:
    """Print how well the estimates for one file agree with really restoring each tensor, and how long they take."""
    model = quantized(original, kind)
    scoring = ["--base", original, "-f", prose, "--chunks", CHUNKS]
    began = time.perf_counter()
    blamed = report("blame", model, *scoring)
    blaming = time.perf_counter() - began
    validating, _ = cost(GGMILL, "validate", model, *scoring)
    estimated = [tensor for tensor in blamed["tensors"] if tensor["kld_estimated"] is not None]
    estimated.sort(key=lambda tensor: -tensor["kld_estimated"])
    chosen = estimated[:10] + random.Random(0).sample(estimated[10:], RANDOM_TENSORS)

    restored = [derived_path(original, f"restored-{index}.gguf") for index in range(len(chosen))]
    for tensor, path in zip(chosen, restored, strict=True):
        run(GGMILL, "mend", model, path, "--base", original, "--tensor-type", f"^{re.escape(tensor['name'])}=Q8_0")
    removed = [blamed["kld_mean"] - judged["kld_mean"] for judged in report("validate", *restored, *scoring)["models"]]
    for path in restored:
        path.unlink()

    correlation = statistics.correlation(ranks([tensor["kld_estimated"] for tensor in chosen]), ranks(removed))
    print_row(name, kind, f"{correlation:.2f}", f"{blaming:.0f} s", f"{blaming / validating:.1f}")


def compare_gain(name: str, original: Path, prose: Path) -> None:
    """Print what 3% more bytes gain in llama-quantize's Q4_0, on other texts than the one that chose the tensors."""
    plain, mended = peer_file(original, "Q4_0", None), derived_path(original, "Q4_0-mended.gguf")
    added = plain.stat().st_size * 3 // 100
    seconds, _ = cost(GGMILL, "mend", plain, mended, "--base", original, f"--add-size={added}B")
    pairs = [text_divergences(original, [plain, mended], *text, CHUNKS) for text in texts(prose).items()]
    ratio = statistics.geometric_mean(after / before for before, after in pairs)
    print_row(name, *(f"{after:.4f} / {before:.4f}" for before, after in pairs), f"{ratio:.2f}", f"{seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prose", type=Path, default=Path("wiki.test.raw"), help="WikiText-2's test split")
    parser.add_argument("parts", nargs="*", metavar="PART", help="ranks, gains")
    arguments = parser.parse_args()
    parts = arguments.parts or ["ranks", "gains"]
    if "ranks" in parts:
        print_header("Model", "Type", "Rank correlation", "Time", "Over `validate`'s")
        for name, original in originals().items():
            for kind in ["Q4_0", "Q3_K_M"]:
                compare_ranks(name, original, kind, arguments.prose)
    if "gains" in parts:
        print_header("Model", "English", "Code", "German", "Ratio", "Time")
        for name, original in originals().items():
            compare_gain(name, original, arguments.prose)


if __name__ == "__main__":
    main()
