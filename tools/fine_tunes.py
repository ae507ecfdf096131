"""Rewrite testdata/golden/fine_tunes from transformers and PEFT. Needs the torch peer's Python.

Each case is a toy, what a trainer changed or saved beside it, and what those libraries make of the result.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from common import BUILT_IN_TEXT, GGMILL, ROOT, run, toy

FOLDER = ROOT / "testdata/golden/fine_tunes"
# Narrow, to keep the saved files small.
NARROW = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": 288}
TINY = {**NARROW, "vocab_size": 8, "num_hidden_layers": 1, "tie_word_embeddings": True}
CONTEXT = 128
CHUNKS = 2
TEXT = "the<|im_end|>a<tool>b<think>the end"

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
ENDS = ["embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}
# A toy, its settings, and PEFT's.
ADAPTERS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "lora": ("llama", {}, {"target_modules": "all-linear"}),
    "ranks": (
        "qwen3",
        {},
        {
            "use_rslora": True,
            "rank_pattern": {"k_proj": 3, "layers.1.self_attn.q_proj": 1},
            "alpha_pattern": {"v_proj": 1},
        },
    ),
    "dora": ("llama", {}, {"use_dora": True, "target_modules": [*ATTENTION, "down_proj"]}),
    "biases": ("qwen2", {}, {"bias": "all", "lora_bias": True, "target_modules": ["q_proj", "v_proj"]}),
    "ends": ("llama", {}, {"target_modules": ENDS}),
    "dora-ends": ("llama", {}, {"target_modules": ENDS, "use_dora": True}),
    "tied-ends": ("llama", TIED, {"target_modules": ENDS}),
    "tied-head": ("llama", TIED, {"modules_to_save": ["lm_head", "input_layernorm"], "target_modules": ["q_proj"]}),
    "tokens": ("llama", TIED, {"trainable_token_indices": [261, 71], "target_modules": ["q_proj"]}),
    "grown": ("llama", {**TIED, "vocab_size": 284}, {"target_modules": ["q_proj"]}),
    "gemma4": ("gemma4", {"head_dim": 16, "vocab_size": 320}, {"target_modules": [*ATTENTION, "per_layer_projection"]}),
    # Every token takes all experts, so that rounding cannot change which.
    "experts": ("qwen3moe", {"moe_intermediate_size": 16, "num_experts_per_tok": 6}, {"target_modules": "all-linear"}),
}

ALL_LINEAR = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
# One of those adapters, and what changes in its adapter_config.json after it is saved. None removes a key.
RECONFIGURED: dict[str, tuple[str, dict[str, Any]]] = {
    "fewer targets": ("lora", {"target_modules": ["k_proj", "mlp.down_proj", "proj"]}),
    "no targets": ("lora", {"target_modules": None}),
    "all linear": ("lora", {"target_modules": "all-linear"}),
    "a pattern that looks ahead": ("lora", {"target_modules": r"(?!.*\.0\.mlp).*_proj"}),
    "one layer": ("lora", {"target_modules": ALL_LINEAR, "layers_to_transform": 1}),
    "named layers": ("lora", {"target_modules": ALL_LINEAR, "layers_to_transform": [0], "layers_pattern": "layers"}),
    "layers beside whole paths": ("lora", {"layers_to_transform": [0]}),
    "excluded names": ("lora", {"exclude_modules": ["v_proj", "model.layers.1.mlp.up_proj"]}),
    "an excluded pattern": ("lora", {"exclude_modules": r".*\.self_attn\..*"}),
    "one end": ("ends", {"target_modules": ["lm_head"]}),
    "no DoRA": ("dora", {"use_dora": False}),
    "no bias on B": ("biases", {"lora_bias": False}),
    "a bias of a module that is no target": ("biases", {"target_modules": ["q_proj"]}),
    "no trained tokens": ("tokens", {"trainable_token_indices": None}),
    "no saved modules": ("tied-head", {"modules_to_save": ["lm_head"]}),
    "no experts": ("experts", {"target_parameters": ["gate.weight"]}),
    "no router": ("experts", {"target_parameters": ["gate_up_proj", "down_proj"]}),
    "excluded experts": ("experts", {"exclude_modules": ["experts", "gate", "q_proj"]}),
    "MiCA": ("lora", {"init_lora_weights": "mica"}),
    "NoRA": ("lora", {"init_lora_weights": "nora"}),
    "converted from CorDA": ("lora", {"corda_config": {"corda_method": "ipm"}}),
}

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
# A toy, and what changes in its config.json. None removes a key.
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "yarn": ("qwen3", {"rope_scaling": YARN}),
    "attention_factor": ("qwen3", {"rope_scaling": {**YARN, "attention_factor": 1.0}}),
    "mscale": ("llama", {"rope_scaling": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    "betas": ("llama", {"rope_scaling": {**YARN, "beta_fast": 8, "beta_slow": 4}}),
    "truncate": ("llama", {"rope_scaling": {**YARN, "truncate": False}}),
    "outer context": ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 32}),
    "llama3 without its context": (
        "llama",
        {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "empty rope_scaling": ("llama", {"rope_scaling": {}, "rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "rope_parameters": (
        "llama",
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    ),
    **{
        f"{family} defaults": (family, {"rope_theta": None, "rms_norm_eps": None})
        for family in ["llama", "mixtral", "qwen2", "qwen3", "qwen3moe", "ernie4_5", "ernie4_5-moe"]
    },
}

# A toy, and settings of which one is null. They are tried as they are, and as a multimodal model's text_config.
NULLS: dict[str, tuple[str, dict[str, Any]]] = {
    "sliding_window": ("mistral", {"sliding_window": None, "max_position_embeddings": 8192}),
    "num_key_value_heads": ("smollm3", {"num_key_value_heads": None}),
    "head_dim": ("ernie4_5", {"head_dim": None}),
    "truncate": ("llama", {"rope_scaling": {**YARN, "truncate": None}}),
    "partial_rotary_factor": (
        "qwen35",
        {"partial_rotary_factor": None, "rope_parameters": {"rope_type": "default", "mrope_section": [6, 5, 5]}},
    ),
    "rope_parameters": ("mistral3", {"rope_parameters": None}),
}

MESSAGES = [{"role": "user", "content": "hi"}]
TEMPLATES = [
    "{{ tools is none }} {{ documents is none }} {{ pad_token }} {{ eos_token }} {{ mask_token is defined }}",
    "{{ {'b': [1, 2.0, 1e-05, 1e16, none], 'a': {}} | tojson(sort_keys=true, separators=(',', ':')) }}",
    "{{ {'b': ['é🙂', []], 'a': true} | tojson(indent='\t', ensure_ascii=true) }}",
    "{{ {'b': '<é>', 'a': [1, 2]} | tojson }} {{ [1, {'a': 2}] | tojson(indent=0) }}",
]


def load(folder: Path) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def perplexity(model: torch.nn.Module, folder: Path) -> float:
    """Score the second half of each chunk, as llama-perplexity does. Token ids are checked by other cases."""
    ids = json.loads(run(GGMILL, "tokenize", "-m", folder, "-f", BUILT_IN_TEXT, "--ids").splitlines()[0])
    leading = json.loads(run(GGMILL, "tokenize", "-m", folder, "-p", "", "--ids").splitlines()[0])
    chunks = torch.tensor(ids[: CHUNKS * CONTEXT]).view(CHUNKS, CONTEXT)
    chunks[:, : len(leading)] = torch.tensor(leading)
    half = CONTEXT // 2
    with torch.no_grad():
        logits = model.eval()(chunks).logits[:, half:-1]
    return round(float(torch.nn.functional.cross_entropy(logits.transpose(1, 2), chunks[:, half + 1 :]).exp()), 3)


def change(folder: Path, changes: dict[str, Any]) -> None:
    """Apply changes by file name: None removes the file, a string replaces it, and a dict sets or removes members."""
    for name, new in changes.items():
        path = folder / name
        if new is None:
            path.unlink()
        elif isinstance(new, str):
            path.parent.mkdir(exist_ok=True)
            path.write_text(new)
        else:
            members = {**json.loads(path.read_text()), **new}
            path.write_text(json.dumps({key: value for key, value in members.items() if value is not None}))


def adapters(scratch: Path) -> dict[str, Any]:
    """Save each adapter of ADAPTERS with PEFT, and return its expected results."""
    cases = {}
    for name, (config, own_settings, lora) in ADAPTERS.items():
        torch.manual_seed(0)
        settings = {**NARROW, **own_settings}
        base = toy(scratch / name, config, settings)
        model = load(base)
        before = perplexity(model, base)
        if name == "grown":
            model.resize_token_embeddings(286, mean_resizing=False)
        model = peft.get_peft_model(
            model, peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": ATTENTION, **lora})
        )
        for weights in (weights for weights in model.parameters() if weights.requires_grad):
            weights.data += 0.15 * torch.randn_like(weights)
        model.save_pretrained(FOLDER / name, safe_serialization=name != "ranks", save_embedding_layers=name == "grown")
        (FOLDER / name / "README.md").unlink()
        change(FOLDER / name, {"adapter_config.json": {"base_model_name_or_path": "toy"}})
        if name == "grown":
            tokenizer = transformers.AutoTokenizer.from_pretrained(base)
            tokenizer.add_special_tokens({"pad_token": "<think>", "eos_token": "<tool>"})
            tokenizer.save_pretrained(FOLDER / name)
        cases[name] = {"config": config, "settings": settings, "base": before, "perplexity": perplexity(model, base)}
        if name == "grown":
            cases[name]["ids"] = tokenizer.encode(TEXT)
        if name == "lora":
            for layer in model.modules():
                if isinstance(layer, peft.tuners.lora.LoraLayer):
                    layer.scale_layer(0.5)
            cases[name]["at_half_scale"] = perplexity(model, base)
    return cases


def reconfigured(scratch: Path) -> dict[str, Any]:
    """Return PEFT's results for adapters whose adapter_config.json was edited after saving."""
    cases = {}
    for name, (adapter, members) in RECONFIGURED.items():
        config, settings, _ = ADAPTERS[adapter]
        base = toy(scratch / name, config, {**NARROW, **settings})
        folder = shutil.copytree(FOLDER / adapter, scratch / f"{name} adapter")
        change(folder, {"adapter_config.json": members})
        model = peft.PeftModel.from_pretrained(load(base), folder)
        cases[name] = {"adapter": adapter, "changes": members, "perplexity": perplexity(model, base)}
    return cases


def nulls(scratch: Path) -> dict[str, Any]:
    """Return transformers' results for configs in which a setting is null."""
    cases = {}
    for name, (config, settings) in NULLS.items():
        # The toy is written with the sizes that the null stands for.
        sizes = {"num_key_value_heads": 4, "head_dim": 16}
        folder = toy(scratch / name, config, sizes)
        path = folder / "config.json"
        path.write_text(json.dumps({**json.loads(path.read_text()), **settings}))
        model = load(folder)
        cases[name] = {
            "config": config,
            "sizes": sizes,
            "settings": settings,
            "context": getattr(model.config, "sliding_window", None) or model.config.max_position_embeddings,
            "perplexity": perplexity(model, folder),
        }
    return cases


def configs(scratch: Path) -> dict[str, Any]:
    """Return transformers' perplexity for each edited config.json in CONFIGS."""
    cases = {}
    for name, (config, members) in CONFIGS.items():
        folder = toy(scratch / name, config, {})
        change(folder, {"config.json": members})
        cases[name] = {
            "config": config,
            "changes": {"config.json": members},
            "perplexity": perplexity(load(folder), folder),
        }
    return cases


def added_token(text: str, number: int, special: bool) -> dict[str, Any]:
    """Return the entry of an added token with the id `number`, as tokenizer.json lists it."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": number, "content": text, "special": special, **flags}


def tokenizer_changes(scratch: Path) -> dict[str, tuple[str, dict[str, Any]]]:
    """Return each tokenizer case, as the toy's config name and the changes to its files."""
    by_bytes = json.loads((toy(scratch / "bytes", "llama", {}) / "tokenizer.json").read_text())
    # It has the same tokens as the tokenizer.model of the ERNIE toy.
    by_pieces = json.loads((toy(scratch / "pieces", "gemma4", {}) / "tokenizer.json").read_text())
    first = len(by_pieces["model"]["vocab"])
    new = [added_token("<tool>", first, True), added_token("<think>", first + 1, False)]
    decoder = {str(token["id"]): {key: value for key, value in token.items() if key != "id"} for token in new}
    pieces = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": False,
        "eos_token": "<tool>",
    }
    bytes_only = {
        "tokenizer.json": None,
        "vocab.json": json.dumps(by_bytes["model"]["vocab"], ensure_ascii=False),
        "merges.txt": "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in by_bytes["model"]["merges"]),
    }
    frame = [{"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    processor = {
        "type": "TemplateProcessing",
        "single": frame,
        "pair": frame,
        "special_tokens": {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}},
    }
    return {
        "only in tokenizer.json, beside tokenizer.model": (
            "ernie4_5",
            {
                "tokenizer.json": json.dumps(
                    {**by_pieces, "added_tokens": by_pieces["added_tokens"] + new}, ensure_ascii=False
                ),
                "tokenizer_config.json": pieces,
            },
        ),
        "only in added_tokens.json": (
            "ernie4_5",
            {
                "added_tokens.json": json.dumps({token["content"]: token["id"] for token in new}),
                "tokenizer_config.json": pieces,
            },
        ),
        "only in tokenizer_config.json": (
            "ernie4_5",
            {"tokenizer_config.json": {**pieces, "added_tokens_decoder": decoder}},
        ),
        "only named by a role": ("llama", {"tokenizer_config.json": {"pad_token": "<think>", "eos_token": "<tool>"}}),
        "only in special_tokens_map.json": ("llama", {"special_tokens_map.json": json.dumps({"eos_token": "<tool>"})}),
        "listed after a gap": (
            "llama",
            {"tokenizer.json": {"added_tokens": [*by_bytes["added_tokens"], added_token("<tool>", 300, True)]}},
        ),
        "vocab.json of GPT-2": ("llama", {**bytes_only, "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"}}),
        "vocab.json of Qwen": (
            "qwen2",
            {
                **bytes_only,
                "added_tokens.json": '{"<tool>": 284}',
                "tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer"},
            },
        ),
        "BOS from the post-processor": (
            "llama",
            {"tokenizer.json": {"post_processor": processor}, "config.json": {"transformers_version": "5.0.0"}},
        ),
        "no limit to the length": (
            "llama",
            {"tokenizer_config.json": '{"model_max_length": Infinity, "eos_token": "<|im_end|>"}'},
        ),
    }


def tokenizers(scratch: Path) -> dict[str, Any]:
    """Return transformers' token ids and EOS id for each tokenizer case."""
    cases = {}
    for name, (config, changes) in tokenizer_changes(scratch).items():
        folder = toy(scratch / name, config, {})
        change(folder, changes)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        cases[name] = {
            "config": config,
            "changes": changes,
            "ids": tokenizer.encode(TEXT),
            "eos": tokenizer.eos_token_id,
        }
    return cases


def templates(scratch: Path) -> dict[str, Any]:
    """Return the prompt that transformers renders from each of TEMPLATES."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        toy(scratch / "chat", "llama", {}), pad_token="<|endoftext|>"
    )
    return {
        source: tokenizer.apply_chat_template(MESSAGES, chat_template=source, tokenize=False) for source in TEMPLATES
    }


def archives(scratch: Path) -> dict[str, Any]:
    """Save one toy with torch.save: with tied weights, views into one storage, and a column-major matrix."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        toy(scratch / "tiny", "llama", TINY), dtype=torch.bfloat16
    )
    weights = model.state_dict()
    gate, up, down = (f"model.layers.0.mlp.{part}_proj.weight" for part in ["gate", "up", "down"])
    weights[gate], weights[up] = torch.cat([weights[gate], weights[up]]).chunk(2)
    weights[down] = weights[down].T.contiguous().T
    torch.save(weights, FOLDER / "zip.bin")
    torch.save(weights, FOLDER / "legacy.bin", _use_new_zipfile_serialization=False)
    return {"settings": TINY}


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    for part in (adapters, reconfigured, configs, nulls, tokenizers, templates, archives):
        with tempfile.TemporaryDirectory() as scratch:
            lines = [
                f"{json.dumps(name)}: {json.dumps(case, ensure_ascii=False)}"
                for name, case in part(Path(scratch)).items()
            ]
        (FOLDER / f"{part.__name__}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
