"""Measure calibration, and print the table of docs/calibration.md: `make quality`.

Usage: quality.py [--prose FILE] [--chunks N] [--effort EFFORT] [CASE]...

No text here is one that calibration sees or was tuned on. All of it takes hours on two cores, so each file and figure
is kept in target/models, and reused.
"""

import argparse
import json
import statistics
import sysconfig
from pathlib import Path

from common import GGMILL, ROOT, converted, cost, llama, peer_divergence, print_header, print_row, run, smol

# From Debian's fortunes-de package: German sayings and quotations.
GERMAN = Path("/usr/share/games/fortunes/de/zitate")
CONVERSATIONS = ROOT / "src/evaluate/built_in_chats.jsonl"
# Models by the names that a case gives them. Any other name is a size of SmolLM2.
OTHER_MODELS = {"granite": "ibm-granite/granite-4.0-350m", "3B": "HuggingFaceTB/SmolLM3-3B"}
# With Q4_0, both files have that preset's types. With any other, ours is the best mix of that size, and llama-quantize
# gets an importance matrix.
CASES = ["135M:Q4_0", "360M:Q4_0", "granite:Q4_K_M", "1.7B:Q4_K_M", "1.7B:Q3_K_M", "1.7B:Q2_K", "3B:Q4_K_M"]


def texts(prose: Path) -> dict[str, str]:
    """Return the evaluation texts by name: English prose, Python code and German."""
    library = Path(sysconfig.get_path("stdlib"))
    code = "".join((library / f"{module}.py").read_text()[4000:6500] for module in ["heapq", "shlex", "csv"])
    code += (library / "difflib.py").read_text()
    return {"English": prose.read_text(), "Code": code, "German": GERMAN.read_text().replace("%\n", "")}


def cached_output(path: Path, *command: object) -> Path:
    """Return `path`, first running the command that writes it if it does not exist."""
    if not path.exists():
        run(*command)
    return path


def derived_path(original: Path, name: str) -> Path:
    """Return the path of a file derived from an F16 model, with `name` in place of "F16.gguf"."""
    return original.with_name(original.name.replace("F16.gguf", name))


def calibrate(original: Path, kind: str, effort: str) -> tuple[Path, list[float]]:
    """Return the calibrated file, with the seconds and peak MiB that it took."""
    output = derived_path(original, f"{kind}-{effort}.gguf")
    record = output.with_name(f"{output.name}.cost")
    if not record.exists():
        target = [kind] if kind == "Q4_0" else ["--target-size", kind]
        flags = ["--calibrate", "--calibration-effort", effort]
        record.write_text(json.dumps(cost(GGMILL, "quantize", *flags, original, output, *target)))
    return output, json.loads(record.read_text())


def peer_file(original: Path, kind: str, imatrix_text: str | None) -> Path:
    """Return llama-quantize's file of this type, made with an imatrix of `imatrix_text` if that is given."""
    if imatrix_text is None:
        plain = derived_path(original, f"{kind}-plain.gguf")
        return cached_output(plain, llama("quantize"), original, plain, kind)
    text, imatrix, weighted = (
        derived_path(original, name) for name in ["text", "imatrix.gguf", f"{kind}-imatrix.gguf"]
    )
    text.write_text(imatrix_text)
    # llama-imatrix gives the same sums, but this build of it is several times slower.
    cached_output(imatrix, GGMILL, "imatrix", "-m", original, "-f", text, "--chunks", 16, "-o", imatrix)
    return cached_output(weighted, llama("quantize"), "--imatrix", imatrix, original, weighted, kind)


def mean_kld(model: Path, logits: Path) -> float:
    """Return llama-perplexity's mean KL divergence from the saved logits, cached on disk."""
    record = logits.with_name(f"{model.name}.{model.parent.name}.{logits.name}.json")
    if not record.exists():
        record.write_text(json.dumps(peer_divergence(model, logits)))
    return float(json.loads(record.read_text()))


def text_divergences(original: Path, models: list[Path], name: str, text: str, chunks: int) -> list[float]:
    """Return each model's mean KL divergence on a text, by llama-perplexity."""
    file, logits = derived_path(original, "text"), derived_path(original, f"{name}-{chunks}.logits")
    file.write_text(text[: 8000 * chunks])
    cached_output(
        logits, llama("perplexity"), "-m", original, "-f", file, "--chunks", chunks, "--kl-divergence-base", logits
    )
    return [mean_kld(model, logits) for model in models]


def chat_divergences(original: Path, models: list[Path]) -> list[float]:
    """Return each model's mean KL divergence on the built-in conversations, which llama-perplexity cannot read."""
    printed = run(GGMILL, "validate", *models, "--base", original, "-f", CONVERSATIONS, "--json")
    report, _ = json.JSONDecoder().raw_decode(printed)
    return [model["kld_mean"] for model in report["models"]]


def measure(case: str, arguments: argparse.Namespace) -> None:
    """Print the row of one case, which is a model and a preset with a colon between them."""
    name, kind = case.split(":")
    original = converted(OTHER_MODELS[name], name) if name in OTHER_MODELS else smol(name)
    all_texts = texts(arguments.prose)
    never_scored = all_texts["English"][len(all_texts["English"]) // 2 :]
    calibrated, (seconds, peak) = calibrate(original, kind, arguments.effort)
    models = [peer_file(original, kind, None if kind == "Q4_0" else never_scored), calibrated]

    pairs = [text_divergences(original, models, *text, arguments.chunks) for text in all_texts.items()]
    pairs.append(chat_divergences(original, models))
    cells = [f"{ours:.4f} / {peer:.4f}" for peer, ours in pairs]
    ratio = statistics.geometric_mean(ours / peer for peer, ours in pairs)
    print_row(case, *cells, f"{ratio:.2f}", f"{seconds:.0f} s", f"{peak:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prose", type=Path, default=Path("wiki.test.raw"), help="WikiText-2's test split")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--effort", choices=["fast", "default", "best"], default="default")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    arguments = parser.parse_args()
    print_header("Case", "English", "Code", "German", "Chats", "Ratio", "Time", "Peak memory")
    for case in arguments.cases or CASES:
        measure(case, arguments)


if __name__ == "__main__":
    main()
