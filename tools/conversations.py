"""Score the assistant's turns of some conversations with transformers, as a reference for `ggmill perplexity`.

    conversations.py MODEL FILE.jsonl    prints the number of scored tokens and their perplexity
    conversations.py                     rewrites testdata/golden/conversations.json, from a toy

It needs the torch peer's Python, and takes records with `messages` and perhaps `tools`.
"""

import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from common import ROOT, toy

Record = dict[str, Any]

# Like Qwen3's template, this one drops a thought once the user has spoken again.
TEMPLATE = """\
{%- if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') | list -%}
<think>{{ message.reasoning_content }}</think>
{%- endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
CALL = {"type": "function", "function": {"name": "weigh", "arguments": {"sack": 2}}}
RECORDS: list[Record] = [
    {
        "tools": [{"type": "function", "function": {"name": "weigh", "parameters": {"type": "object"}}}],
        "messages": [
            {"role": "user", "content": "Weigh the second sack."},
            {"role": "assistant", "content": "", "reasoning_content": "I need the scale.", "tool_calls": [CALL]},
            {"role": "tool", "content": "25 kg"},
            {"role": "assistant", "content": "It weighs 25 kg."},
        ],
    },
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "What does the miller do?"},
            {"role": "assistant", "content": "He grinds the grain.", "reasoning_content": "Mills grind."},
            {"role": "user", "content": "And then?"},
            {"role": "assistant", "content": "He sells the flour."},
        ]
    },
]


def score(name: str, records: list[Record]) -> dict[str, float]:
    """Score each reply after its own generation prompt, through the EOS token that ends it."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    losses: list[float] = []
    for record in records:
        messages = record["messages"]
        options = {"tools": record.get("tools"), "return_dict": False}
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, **options)
            whole = tokenizer.apply_chat_template(messages[: index + 1], **options)
            if whole[: len(prompt)] != prompt:
                raise ValueError(f"the reply {message} does not follow its prompt's tokens")
            ids = torch.tensor(whole[: whole.index(tokenizer.eos_token_id, len(prompt)) + 1])
            with torch.no_grad():
                logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
            losses += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none").tolist()
    return {"tokens": len(losses), "perplexity": round(math.exp(sum(losses) / len(losses)), 4)}


def main() -> None:
    if sys.argv[1:]:
        name, file = sys.argv[1:]
        print(json.dumps(score(name, [json.loads(line) for line in Path(file).read_text().splitlines()])))
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = toy(Path(scratch) / "toy", "llama", {})
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        golden = {"template": TEMPLATE, "records": RECORDS, **score(str(folder), RECORDS)}
    (ROOT / "testdata/golden/conversations.json").write_text(json.dumps(golden, indent=1) + "\n")


if __name__ == "__main__":
    main()
