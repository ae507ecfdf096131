"""Check families against transformers and llama.cpp, on tiny checkpoints that transformers writes: `make families`.

Usage: families.py [CASE]...
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import compare
from common import BUILT_IN_TEXT, GGMILL, llama, peer_divergence, peer_perplexity, print_header, print_row, run, toy

CONTEXT, CHUNKS = 512, 2
# K-quants need rows that 256 divides.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
NET = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
EXPERTS = {"moe_intermediate_size": 256}
DIVISORS = [1 + pair / 4 for pair in range(24)]
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 24, "long_factor": DIVISORS}
VISION_CONFIG = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
# Each case's toy, its changes to that, and the multimodal model that holds it, if any.
CASES: dict[str, tuple[str, dict[str, Any], str | None]] = {
    "qwen35": ("qwen35", NET, None),
    "qwen35, with vision": ("qwen35", {**NET, "linear_num_key_heads": 4}, "qwen3_5"),
    "qwen35moe": ("qwen35moe", {**NET, **EXPERTS, "shared_expert_intermediate_size": 256}, None),
    "gemma4 as 31B": ("gemma4-moe", {"global_head_dim": 128, "enable_moe_block": False, "num_experts": None}, None),
    "gemma4 as 26B-A4B": ("gemma4-moe", {"global_head_dim": 128, **EXPERTS}, None),
    "gpt-oss": ("gpt-oss", {}, None),
    "gemma3": ("gemma3", {"query_pre_attn_scalar": 64}, None),
    "gemma3, with vision": ("gemma3", {"query_pre_attn_scalar": 64, "sliding_window_pattern": 2}, "gemma3"),
    "mistral3": ("mistral3", {}, None),
    "mistral3, with vision": ("mistral3", {}, "mistral3"),
    "phi3": ("phi3", {"rope_scaling": LONG_ROPE}, None),
    "lfm2": ("lfm2", {"block_auto_adjust_ff_dim": True, "intermediate_size": 700}, None),
    "granite": ("granite", {}, None),
    "smollm3": ("smollm3", {}, None),
}


def scatter(name: str, weights: torch.Tensor) -> None:
    """Moves every parameter far enough from its default to show in the output."""
    noise = torch.randn_like(weights)
    if name.endswith("A_log"):
        weights.copy_(1.5 * noise - 3)
    elif weights.dim() == 1 or name.endswith("bias"):
        weights.add_(0.2 * noise)
    else:
        weights.copy_(noise / weights.shape[-1] ** 0.5)


def write_checkpoint(folder: Path, name: str, settings: dict[str, Any], wrapper: str | None) -> None:
    """Have transformers save a tiny random model, inside the multimodal model `wrapper` if one is given."""
    source = toy(folder.with_name("toy"), name, {**WIDE, **settings, "torch_dtype": "float32"})
    config = transformers.AutoConfig.from_pretrained(source)
    torch.manual_seed(0)
    if wrapper:
        vision = {**VISION_CONFIG, "depth": 1, "num_heads": 2, "head_dim": 16, "out_hidden_size": 256}
        tied = config.tie_word_embeddings
        config = transformers.AutoConfig.for_model(
            wrapper, text_config=config.to_dict(), vision_config=vision, tie_word_embeddings=tied
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter, weights in model.state_dict().items():
            scatter(parameter, weights)
    model.save_pretrained(folder)
    for file in source.glob("tokenizer*"):
        shutil.copy(file, folder)


def check(scratch: Path, case: str) -> None:
    """Convert one case's checkpoint, and compare ggmill's results with those of transformers and llama.cpp."""
    folder, original = scratch / "checkpoint", scratch / "F32.gguf"
    write_checkpoint(folder, *CASES[case])
    run(GGMILL, "convert", "-y", folder, "--outtype", "f32", "--outfile", original)

    scoring = ["-f", BUILT_IN_TEXT, "-c", CONTEXT, "--chunks", CHUNKS]
    ids = json.loads(compare.ggmill("tokenize", "-m", original, "-f", BUILT_IN_TEXT, "--ids"))
    bos = ids[0] if ids[0] == 1 else None
    expected = compare.perplexity(compare.load(folder), ids, bos, CONTEXT, CHUNKS)
    ours = json.loads(compare.ggmill("perplexity", "-m", original, *scoring, "--json"))["perplexity"]
    peer = peer_perplexity("-m", original, *scoring)

    same = []
    for kind in ["Q4_0", "Q4_K_M"]:
        run(GGMILL, "quantize", "-y", folder, scratch / f"{kind}.gguf", kind)
        run(llama("quantize"), original, scratch / "peer.gguf", kind)
        same.append((scratch / f"{kind}.gguf").read_bytes() == (scratch / "peer.gguf").read_bytes())

    logits, calibrated = scratch / "logits", scratch / "calibrated.gguf"
    run(GGMILL, "quantize", "-y", "--calibrate", "--calibration-effort", "fast", folder, calibrated, "Q4_0")
    run(llama("perplexity"), "-m", original, *scoring, "--kl-divergence-base", logits)
    better, plain = (peer_divergence(model, logits) for model in [calibrated, scratch / "Q4_0.gguf"])
    gaps = (f"{100 * (found / expected - 1):+.3f}%" for found in [ours, peer])
    print_row(case, *gaps, "Same" if all(same) else "DIFFERENT", f"{better / plain:.2f}")


def main() -> None:
    transformers.logging.disable_progress_bar()
    print_header("Case", "ggmill", "llama.cpp", "Q4_0 and Q4_K_M", "Calibrated over plain")
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            check(Path(scratch), case)


if __name__ == "__main__":
    main()
