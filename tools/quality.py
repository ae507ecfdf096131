"""Measure calibration, and print the tables of docs/calibration.md: `make quality`.

Usage: quality.py [--prose FILE] [--chunks N] [PART]...

No text here is one that calibration sees or was tuned on. All of it takes hours on two cores, so each file and figure
is kept in target/models, and reused.
"""

import argparse
import json
import sysconfig
from pathlib import Path

from common import GGMILL, cost, generated, llama, peer_divergence, print_header, print_row, run, shape, smol

# From Debian's fortunes-de package: German sayings and quotations.
GERMAN = Path("/usr/share/games/fortunes/de/zitate")
SIZES = ["135M", "360M", "1.7B"]
LADDER = ["Q4_0", "Q4_K_M", "Q6_K"]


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


def calibrate(original: Path, kinds: list[str]) -> tuple[Path, list[float]]:
    """Return the calibrated file (a folder, for several types), with the seconds and peak MiB that it took."""
    output = derived_path(original, f"{kinds[0]}-calibrated.gguf" if len(kinds) == 1 else "ladder")
    record = output.with_name(f"{output.name}.cost")
    if not record.exists():
        record.write_text(json.dumps(cost(GGMILL, "quantize", "--calibrate", original, output, ",".join(kinds))))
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


def compare(label: str, original: Path, models: list[Path], all_texts: dict[str, str], chunks: int) -> None:
    """Print a row of KL divergences for each text. llama-quantize's model comes first in `models`."""
    for name, text in all_texts.items():
        file, logits = derived_path(original, "text"), derived_path(original, f"{name}-{chunks}.logits")
        file.write_text(text[: 8000 * chunks])
        cached_output(
            logits, llama("perplexity"), "-m", original, "-f", file, "--chunks", chunks, "--kl-divergence-base", logits
        )
        peer, ours = (mean_kld(model, logits) for model in models)
        print_row(label, name, f"{peer:.4f}", f"{ours:.4f}", f"{ours / peer:.2f}")


def sizes(arguments: argparse.Namespace) -> None:
    """Compare files made for a target size with llama-quantize's presets of that size."""
    english, code, _ = texts(arguments.prose).values()
    original = smol("1.7B")
    print_header("At the size of", "Text", "llama-quantize", "Target size", "Ratio")
    for name, flags, kinds in [
        ("sized", [], ["Q3_K_M", "IQ4_XS"]),
        ("sized-calibrated", ["--calibrate"], ["Q2_K", "Q3_K_M", "Q4_K_M"]),
    ]:
        peers = [peer_file(original, kind, english[len(english) // 2 :]) for kind in kinds]
        limits, folder = [str(peer.stat().st_size) for peer in peers], derived_path(original, name)
        cached_output(folder, GGMILL, "quantize", *flags, "--target-size", ",".join(limits), original, folder)
        for kind, peer, limit in zip(kinds, peers, limits, strict=True):
            models = [peer, next(folder.glob(f"*-{limit}.gguf"))]
            compare(" ".join([kind, *flags]), original, models, {"English": english, "Code": code}, arguments.chunks)


def divergence(arguments: argparse.Namespace) -> None:
    """Compare the KL divergence of calibrated files with that of llama-quantize's."""
    all_texts = texts(arguments.prose)
    never_scored = all_texts["English"][len(all_texts["English"]) // 2 :]
    cases = [(size, "Q4_0", None) for size in SIZES]
    print_header("Model", "Text", "llama-quantize", "Calibrated", "Ratio")
    for size, kind, imatrix_text in [*cases, ("1.7B", "Q4_K_M", never_scored)]:
        original = smol(size)
        models = [peer_file(original, kind, imatrix_text), calibrate(original, [kind])[0]]
        label = f"{size} {kind}" + (", the peer with an imatrix" if imatrix_text else "")
        compare(label, original, models, all_texts, arguments.chunks)


def costs(_arguments: argparse.Namespace) -> None:
    """Print the time and peak memory of calibrating models of several sizes."""
    # Llama 3's 8B has 32 such layers. The vocabulary is cut in proportion, so that it keeps its share of the work.
    two_layers = generated("two-layers", "llama", shape(4096, 14336, 2, 32, 8, 128, 131072 // 16))
    print_header("Q4_0 of", "Time", "Peak memory")
    for name, original in [*((size, smol(size)) for size in SIZES), ("Two layers of 8B's shape", two_layers)]:
        _, (seconds, peak) = calibrate(original, ["Q4_0"])
        print_row(name, f"{seconds:.0f} s", f"{peak:.0f} MiB")


def ladder(_arguments: argparse.Namespace) -> None:
    """Compare the time of calibrating several types in one run with that of separate runs."""
    original = smol("135M")
    apart = sum(calibrate(original, [kind])[1][0] for kind in LADDER)
    _, (together, peak) = calibrate(original, LADDER)
    print_header("135M", "In three runs", "In one", "Ratio", "Peak memory")
    print_row(",".join(LADDER), f"{apart:.0f} s", f"{together:.0f} s", f"{together / apart:.2f}", f"{peak:.0f} MiB")


def main() -> None:
    parts = {part.__name__: part for part in (costs, ladder, divergence, sizes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prose", type=Path, default=Path("wiki.test.raw"), help="WikiText-2's test split")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
