"""Save logits.npy into each checkpoint folder that transformers can run: original_logits.py TOKENS FOLDER..."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers


def main() -> None:
    tokens = torch.tensor([json.loads(sys.argv[1])])
    for folder in map(Path, sys.argv[2:]):
        if json.loads((folder / "config.json").read_text())["model_type"] not in transformers.CONFIG_MAPPING:
            continue
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        if any(report.values()):
            raise RuntimeError(f"{folder.name} is not in its family's real layout: {report}")
        with torch.no_grad():
            np.save(folder / "logits.npy", model(tokens).logits[0].numpy())


if __name__ == "__main__":
    main()
