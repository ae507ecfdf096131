"""Check in llama.cpp that a block for multi-token prediction loads, drafts, and changes no logit: `make mtp`.

If llama.cpp has also been compiled for this CPU, by `tools/peers.sh native`, that build's logits are compared too.
"""

import sys
import tempfile
from pathlib import Path

from common import BUILT_IN_TEXT, GGMILL, PEERS, llama, print_header, print_row, run, toy
from serving import serving_by_peer

SIZES = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
SIZES |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "shared_expert_intermediate_size": 256}
NATIVE_DIGEST = """
import hashlib, sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=256, logits_all=True, verbose=False)
model.eval(list(range(3, 200)))
print(hashlib.sha256(model.scores[:197].tobytes()).hexdigest())
"""


def logits(model: Path) -> list[object]:
    """Return the model's logits on a text, or their digest, from each build of llama.cpp that is installed."""
    file = model.with_suffix(".logits")
    run(llama("perplexity"), "-m", model, "-f", BUILT_IN_TEXT, "-c", 256, "--chunks", 1, "--kl-divergence-base", file)
    results: list[object] = [file.read_bytes()]
    if (PEERS / "native/.ready").exists():
        results.append(run(PEERS / "native/bin/python", "-c", NATIVE_DIGEST, model).split()[0])
    return results


def drafted_tokens(model: Path, *flags: object) -> int:
    with serving_by_peer(model, "--spec-type", "draft-mtp", "-c", 256, *flags) as server:
        request = {"prompt": "the mill", "n_predict": 16, "temperature": 0, "grammar": "root ::= [a-z]{99}"}
        return int(server.ok("/completion", request)["timings"].get("draft_n", 0))


def main() -> None:
    print_header("Family", "File", "Same logits without the block", "Drafts from the model", "From its own file")
    for family in sys.argv[1:] or ["qwen35", "qwen35moe"]:
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            checkpoint = toy(scratch / "toy", family, {**SIZES, "mtp_num_hidden_layers": 1})
            whole, plain, block = (scratch / f"{name}.gguf" for name in ["whole", "plain", "mtp-block"])
            run(GGMILL, "quantize", checkpoint, block, "Q8_0", "--mtp")
            for flags in ["F16", "Q4_K_M", "IQ3_XS --calibrate --calibration-tokens 512"]:
                run(GGMILL, "quantize", "-y", checkpoint, whole, *flags.split())
                plain.unlink(missing_ok=True)
                run(GGMILL, "quantize", whole, plain, "COPY", "--no-mtp")
                same = [str(a == b) for a, b in zip(logits(whole), logits(plain), strict=True)]
                print_row(family, flags, ", ".join(same), drafted_tokens(whole), drafted_tokens(plain, "-md", block))


if __name__ == "__main__":
    main()
