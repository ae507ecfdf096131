"""Compare a GGUF, as ggmill runs it, with transformers' run of the checkpoint that it was made from.

`ggmill validate` reads a checkpoint with the description that converted it, so it cannot see a mistake in that
description. This can. It needs ggmill, torch and transformers, and memory for the checkpoint in F32. The exit status is
1 if the token ids differ, or the perplexities by more than the tolerance.
"""

import argparse
import json
import math
import shutil
import subprocess
from pathlib import Path

import torch
import transformers

from common import BUILT_IN_TEXT, GGMILL


def ggmill(*arguments: object) -> str:
    """Run ggmill and return its standard output. Exit with status 2 if it fails."""
    program = GGMILL if GGMILL.exists() else shutil.which("ggmill") or GGMILL
    done = subprocess.run([program, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(2)
    return done.stdout


def load(checkpoint: str | Path) -> transformers.PreTrainedModel:
    """Load a text or multimodal checkpoint with transformers, in F32."""
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    is_multimodal = hasattr(config, "vision_config")
    loader = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(checkpoint, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:
        raise SystemExit(f"{checkpoint}: transformers finds no weights for {sorted(report['missing_keys'])[:3]}")
    return model


def perplexity(
    model: transformers.PreTrainedModel, ids: list[int], bos: int | None, context: int, chunks: int
) -> float:
    """Compute perplexity as llama-perplexity does: only the second half of each chunk is scored."""
    rows = torch.tensor(ids[: chunks * context]).view(chunks, context)
    if bos is not None:
        rows[:, 0] = bos
    total = 0.0
    for row in rows:
        with torch.no_grad():
            logits = model(row[None]).logits[0, context // 2 : -1]
        total += torch.nn.functional.cross_entropy(logits.double(), row[context // 2 + 1 :]).item()
    return math.exp(total / chunks)


def main() -> None:
    transformers.logging.disable_progress_bar()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a folder or a Hub name")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("-f", "--file", type=Path, default=BUILT_IN_TEXT, help="the text to score")
    parser.add_argument("-c", "--context", type=int, default=512)
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--tolerance", type=float, default=0.5, help="in percent; raise it for a quantized file")
    arguments = parser.parse_args()

    scoring = ["-m", arguments.gguf, "-f", arguments.file]
    report = json.loads(ggmill("perplexity", *scoring, "-c", arguments.context, "--chunks", arguments.chunks, "--json"))
    scored = report["chunks"] * arguments.context
    found = json.loads(ggmill("tokenize", *scoring, "--ids"))[:scored]
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.checkpoint)
    expected = tokenizer(arguments.file.read_text(encoding="utf-8-sig")).input_ids[:scored]
    if found != expected:
        at = next(at for at in range(scored) if found[at : at + 1] != expected[at : at + 1])
        print(f"Token ids: from number {at} on, {found[at : at + 4]} where transformers has {expected[at : at + 4]}")
        raise SystemExit(1)
    print(f"Token ids: all {scored} are the same")

    bos = tokenizer.bos_token_id if expected[0] == tokenizer.bos_token_id else None
    theirs = perplexity(load(arguments.checkpoint), expected, bos, arguments.context, report["chunks"])
    gap = 100 * (report["perplexity"] / theirs - 1)
    print(f"Perplexity: {report['perplexity']:.4f} in ggmill, {theirs:.4f} in transformers ({gap:+.3f}%)")
    raise SystemExit(0 if abs(gap) <= arguments.tolerance else 1)


if __name__ == "__main__":
    main()
