"""Judge calibration with llama-perplexity, and print the table of docs/quantization.md: `make quality`.

Usage: quality.py [--prose FILE] [--chunks N] SIZE:TYPE[:CALIBRATION_TOKENS]...

No text here is one that calibration sees or was tuned on. Files already in target/models are reused.
"""

import argparse
import re
import sysconfig
import tempfile
from pathlib import Path

from common import GGMILL, WORK, llama, print_header, print_row, run, smol

# From Debian's fortunes-de package: German sayings and quotations.
GERMAN = Path("/usr/share/games/fortunes/de/zitate")


def texts(prose: Path) -> dict[str, str]:
    library = Path(sysconfig.get_path("stdlib"))
    code = "".join((library / f"{module}.py").read_text()[4000:6500] for module in ["heapq", "shlex", "csv"])
    code += (library / "difflib.py").read_text()
    return {"English": prose.read_text(), "Code": code, "German": GERMAN.read_text().replace("%\n", "")}


def made(path: Path, *command: object) -> Path:
    if not path.exists():
        run(*command)
    return path


def candidates(size: str, kind: str, flags: list[str], imatrix_text: Path) -> list[Path]:
    """llama-quantize's file, the same with an importance matrix, and the calibrated one."""
    original = smol(size)
    imatrix, plain, weighted, calibrated = (
        WORK / f"smol-{size}-{name}.gguf"
        for name in ["imatrix", f"{kind}-plain", f"{kind}-imatrix", f"{kind}-calibrated"]
    )
    # llama-imatrix gives the same sums, but this build of it is several times slower.
    made(imatrix, GGMILL, "imatrix", "-m", original, "-f", imatrix_text, "--chunks", 16, "-o", imatrix)
    return [
        made(plain, llama("quantize"), original, plain, kind),
        made(weighted, llama("quantize"), "--imatrix", imatrix, original, weighted, kind),
        made(calibrated, GGMILL, "quantize", "--calibrate", *flags, original, calibrated, kind),
    ]


def divergence(model: Path, logits: Path) -> float:
    report = run(llama("perplexity"), "-m", model, "--kl-divergence-base", logits, "--kl-divergence")
    return float(re.findall(r"Mean +KLD: +(\S+)", report)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prose", type=Path, default=Path("wiki.test.raw"), help="WikiText-2's test split")
    parser.add_argument("--chunks", type=int, default=3)
    parser.add_argument("cases", nargs="*", default=["135M:Q4_0", "360M:Q4_0", "135M:Q4_K_M:4096", "135M:Q6_K:4096"])
    arguments = parser.parse_args()
    all_texts = texts(arguments.prose)

    print_header("Model", "Text", "llama-quantize", "With imatrix", "Calibrated", "Over plain", "Over imatrix")
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "text"
        for size, kind, *tokens in (case.split(":") for case in arguments.cases):
            # The second half of the prose, which is never scored.
            file.write_text(all_texts["English"][len(all_texts["English"]) // 2 :])
            models = candidates(size, kind, [f"--calibration-tokens={count}" for count in tokens], file)
            for name, text in all_texts.items():
                file.write_text(text[: 8000 * arguments.chunks])
                logits = WORK / f"smol-{size}-{name}-{arguments.chunks}.logits"
                made(
                    logits,
                    llama("perplexity"),
                    "-m",
                    smol(size),
                    "-f",
                    file,
                    "--chunks",
                    arguments.chunks,
                    "--kl-divergence-base",
                    logits,
                )
                plain, weighted, ours = figures = [divergence(model, logits) for model in models]
                print_row(
                    f"{size} {kind}",
                    name,
                    *[f"{figure:.4f}" for figure in figures],
                    f"{ours / plain:.2f}",
                    f"{ours / weighted:.2f}",
                )


if __name__ == "__main__":
    main()
