"""Check projectors in llama.cpp against transformers: `make projectors`.

Usage: projectors.py [--golden] [CASE]...

Each case but SmolVLM is a tiny checkpoint that transformers writes. Its picture has a size that neither side changes.
--golden saves the checkpoints' configs and tensor shapes for the tests.
"""

import base64
import io
import json
import re
import sys
import tempfile
import wave
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.gemma4 import modeling_gemma4

from common import GGMILL, ROOT, llama, print_header, print_row, run
from families import scatter
from serving import serving_by_peer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEW_TOKENS = 8
PATCH = 16
MARKERS = (
    "<start_of_image> <end_of_image> <|vision_start|> <|vision_end|> [IMG_END] <|image> <image|> <|audio> <audio|>"
)
SPECIAL = ["<|pad|>", "<|bos|>", "<|eos|>", "<|picture|>", "<|sound|>", "<|video|>", "[IMG_BREAK]", *MARKERS.split()]
PICTURE, SOUND, VIDEO, BREAK = range(3, 7)
TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 64, "intermediate_size": 96, "depth": 3, "num_heads": 2, "out_hidden_size": 64}
QWEN_TOWER |= {"num_position_embeddings": 64}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
# llama.cpp aborts if DeepStack feeds the last layer, which it does in no released model.
QWEN_TEXT = {"rope_parameters": QWEN_ROPE, "num_hidden_layers": 3}
QWEN = {"image_token_id": PICTURE, "video_token_id": VIDEO, "vision_start_token_id": 9, "vision_end_token_id": 10}
DEEPSTACK = {**QWEN, "vision_config": {**QWEN_TOWER, "deepstack_visual_indexes": [0, 2]}}
GEMMA4_TOWER = {**TOWER, "head_dim": 32, "num_key_value_heads": 2, "position_embedding_size": 64}
GEMMA4 = {"image_token_id": PICTURE, "audio_token_id": SOUND, "video_token_id": VIDEO}
AUDIO_TOWER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 96}
WITH_AUDIO = {**GEMMA4, "vision_config": {**GEMMA4_TOWER, "use_clipped_linears": True}, "audio_config": AUDIO_TOWER}
BIDIRECTIONAL = {"sliding_window": 512, "use_bidirectional_attention": "vision"}
# Each case's model type, its text model's toy with the changes to that, and its other settings.
CASES: dict[str, tuple[str, str, dict[str, Any], dict[str, Any]]] = {
    "gemma3": ("gemma3", "gemma3", {"sliding_window": 512}, {
        "vision_config": {**TOWER, "image_size": 128, "patch_size": PATCH}, "mm_tokens_per_image": 16,
        "image_token_index": PICTURE}),
    "qwen3vl": ("qwen3_vl", "qwen3", QWEN_TEXT, DEEPSTACK),
    "qwen3vlmoe": ("qwen3_vl_moe", "qwen3moe", {**QWEN_TEXT, "head_dim": 32}, DEEPSTACK),
    "qwen35": ("qwen3_5", "qwen35", {}, {**QWEN, "vision_config": QWEN_TOWER}),
    "mistral3": ("mistral3", "mistral", {"sliding_window": None}, {
        "vision_config": {**TOWER, "head_dim": 32, "image_size": 256, "patch_size": PATCH, "hidden_act": "silu"},
        "image_token_index": PICTURE}),
    "gemma4": ("gemma4", "gemma4", BIDIRECTIONAL, WITH_AUDIO),
    "gemma4, sound": ("gemma4", "gemma4", {}, WITH_AUDIO),
    "gemma4 as 31B": ("gemma4", "gemma4-moe", BIDIRECTIONAL, {
        **GEMMA4, "vision_config": {**GEMMA4_TOWER, "standardize": True}}),
}  # fmt: skip
# What llama.cpp puts before and after the embeddings of a picture or a sound.
FRAMES = {
    "gemma3": ["<start_of_image>", "<end_of_image>"],
    "qwen": ["<|vision_start|>", "<|vision_end|>"],
    "mistral3": ["", "[IMG_END]"],
    "gemma4, sound": ["<|audio>", "<audio|>"],
    "gemma4": ["<|image>", "<image|>"],
}


def write_tokenizer(folder: Path) -> Tokenizer:
    """Write a vocabulary with every family's tokens for pictures and sounds.

    It has only ASCII, since llama-server fails on a random reply that is not UTF-8.
    """
    tokens = [*SPECIAL, *map(chr, [*range(33, 127), *range(256, 289)]), "th"]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": False}))
    return tokenizer


def write_checkpoint(folder: Path, case: str) -> Any:  # noqa: ANN401
    """Have transformers save a tiny random model, and return it."""
    model_type, text_toy, changes, settings = CASES[case]
    text = json.loads((ROOT / f"testdata/configs/{text_toy}.json").read_text()) | changes
    for setting in ["architectures", "torch_dtype", *(["model_type"] if "_vl" in model_type else [])]:
        text.pop(setting, None)
    tied = text.get("tie_word_embeddings", False)
    config = transformers.AutoConfig.for_model(model_type, text_config=text, tie_word_embeddings=tied, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, weights in model.state_dict().items():
        if name.endswith(("put_min", "put_max")):
            weights.fill_(-2.0 if name.endswith("min") else 2.5)
        elif weights.dim() > 3:
            weights.normal_(std=weights[0].numel() ** -0.5)
        elif weights.is_floating_point():
            scatter(name, weights)
    model.save_pretrained(folder)
    statistics = (
        {"do_normalize": False} if model_type == "gemma4" else {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    )
    (folder / "preprocessor_config.json").write_text(json.dumps(statistics))
    return model


def picture(case: str) -> tuple[bytes, list[int], dict[str, torch.Tensor]]:
    """Return a picture of noise as a PNG, the ids that stand for it, and its form as the case's model takes it."""
    side = 768 if case.startswith("gemma4") else 128
    pixels = numpy.random.default_rng(0).integers(0, 256, (side // 4, side // 4, 3), numpy.uint8)
    pixels = pixels.repeat(4, 0).repeat(4, 1)
    png = io.BytesIO()
    Image.fromarray(pixels).save(png, "PNG")
    colours = torch.tensor(pixels) / 255
    planes = ((colours - 0.5) / 0.25).permute(2, 0, 1)
    grid = side // PATCH
    if case == "gemma3":
        return png.getvalue(), [PICTURE] * 16, {"pixel_values": planes[None]}
    if case == "mistral3":
        ids = ([PICTURE] * (grid // 2) + [BREAK]) * (grid // 2)
        return png.getvalue(), ids[:-1], {"pixel_values": planes[None], "image_sizes": torch.tensor([[side, side]])}
    if case.startswith("qwen"):
        # Patches come in the blocks of four that are merged, and each has the same picture as two frames.
        blocks = planes.reshape(3, grid // 2, 2, PATCH, grid // 2, 2, PATCH).permute(1, 4, 2, 5, 0, 3, 6)
        patches = blocks.reshape(grid * grid, 3, 1, PATCH * PATCH).repeat(1, 1, 2, 1).flatten(1)
        inputs = {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, grid, grid]])}
        return png.getvalue(), [PICTURE] * (grid * grid // 4), inputs
    patches = colours.reshape(grid, PATCH, grid, PATCH, 3).transpose(1, 2).reshape(1, grid * grid, -1)
    positions = torch.tensor([[[x, y] for y in range(grid) for x in range(grid)]])
    return png.getvalue(), [PICTURE] * (grid * grid // 9), {"pixel_values": patches, "image_position_ids": positions}


def sound() -> tuple[bytes, list[int], dict[str, torch.Tensor]]:
    """Return a rising tone in noise, in the three forms of `picture`."""
    rate = 16000
    seconds = numpy.arange(2 * rate) / rate
    tone = 0.3 * numpy.sin(2000 * seconds**2) + 0.05 * numpy.random.default_rng(0).standard_normal(len(seconds))
    samples = (tone * 32768).astype(numpy.int16)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    features = transformers.Gemma4AudioFeatureExtractor()([samples / numpy.float32(32768)], return_tensors="pt")
    return file.getvalue(), [SOUND] * int(features["input_features_mask"][0, ::4].sum()), dict(features)


def follow_peers_gemma4() -> None:
    """Give transformers the two mistakes that llama.cpp's build 9222 makes on Gemma 4's pictures.

    A picture's tokens see each other in every layer, and are normalized after their projection and not before it.
    """
    embedder = modeling_gemma4.Gemma4MultimodalEmbedder
    forward = embedder.forward

    def norm_last(self: Any, inputs_embeds: torch.Tensor) -> torch.Tensor:  # noqa: ANN401
        if inputs_embeds.shape[-1] == AUDIO_TOWER["output_proj_dims"]:
            return forward(self, inputs_embeds)
        return self.embedding_pre_projection_norm(self.embedding_projection(inputs_embeds))

    create_masks = modeling_gemma4.create_masks_for_vision_model

    def same_in_all_layers(*arguments: object, **keywords: object) -> dict[str, object]:
        masks = create_masks(*arguments, **keywords)
        return dict.fromkeys(masks, masks["sliding_attention"])

    embedder.forward = norm_last
    modeling_gemma4.create_masks_for_vision_model = same_in_all_layers


def check_tiny(scratch: Path, case: str) -> dict[str, Any]:
    """Print how llama.cpp's reply differs from transformers'. Return the checkpoint's config and shapes."""
    folder = scratch / "checkpoint"
    model = write_checkpoint(folder, case)
    tokenizer = write_tokenizer(folder)
    run(GGMILL, "convert", folder, "--outtype", "f32", "-o", scratch / "tiny.gguf")

    media, media_ids, inputs = sound() if "sound" in case else picture(case)
    opening, closing = next(frame for name, frame in FRAMES.items() if case.startswith(name))
    ids = torch.tensor([tokenizer.encode(f"See {opening}").ids + media_ids + tokenizer.encode(f"{closing} now").ids])
    if case != "mistral3":
        kinds = (ids == PICTURE).long() + 3 * (ids == SOUND)
        inputs["token_type_ids" if case == "gemma3" else "mm_token_type_ids"] = kinds
    greedy = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs, **greedy)

    flags = ["--mmproj", scratch / "mmproj-tiny-F32.gguf", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 1024]
    with serving_by_peer(scratch / "tiny.gguf", *flags, "--no-jinja", "--chat-template", "chatml") as server:
        text = f"See {server.get('/props')['media_marker']} now"
        prompt = {"prompt_string": text, "multimodal_data": [base64.b64encode(media).decode()]}
        sampling = {"n_predict": NEW_TOKENS, "temperature": 0, "n_probs": 5, "return_tokens": True}
        reply = server.ok("/completion", {"prompt": prompt, **sampling})
    expected_ids = expected.sequences[0, ids.shape[1] :].tolist()
    same = next(
        (index for index, (a, b) in enumerate(zip(reply["tokens"], expected_ids, strict=False)) if a != b), None
    )
    first = reply["completion_probabilities"][0]["top_logprobs"]
    logprobs = expected.logits[0][0].log_softmax(-1)
    gap = max(abs(entry["logprob"] - float(logprobs[entry["id"]])) for entry in first)
    print_row(case, "Same" if reply["tokens"] == expected_ids else f"Differ from token {same}", f"{gap:.4f}")

    shapes = {name: list(tensor.shape) for name, tensor in load_file(folder / "model.safetensors").items()}
    return {"config": json.loads((folder / "config.json").read_text()), "shapes": shapes}


def check_smolvlm(scratch: Path) -> None:
    """Print the description of a drawing by transformers, and by llama-mtmd-cli with ggmill's files."""
    # A wide picture is cut into 4 tiles, where a square one would give 16.
    drawing = Image.new("RGB", (2048, 512), "white")
    ImageDraw.Draw(drawing).ellipse((820, 56, 1220, 456), "red")
    drawing.save(scratch / "drawing.png")
    question = "What shape and colour is this?"

    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    content = [{"type": "image"}, {"type": "text", "text": question}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[drawing], return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=24)[0, inputs["input_ids"].shape[1] :]
    print_row("SmolVLM in transformers", processor.decode(ids, skip_special_tokens=True).strip(), "")
    for kind in ["F16", "Q8_0"]:
        run(GGMILL, "convert", SMOLVLM, "--outtype", kind, "-o", scratch / f"smol-{kind}.gguf")
        files = ["-m", scratch / f"smol-{kind}.gguf", "--mmproj", scratch / f"mmproj-smol-{kind}.gguf"]
        flags = ["--image", scratch / "drawing.png", "-p", question, "--temp", 0, "-n", 24, "--no-warmup"]
        # This build has no SIMD code, and without BLAS takes minutes for each tile.
        printed = run("env", "MTMD_BACKEND_DEVICE=BLAS", llama("mtmd-cli"), *files, *flags, "-fa", "off")
        print_row(f"SmolVLM in {kind}", re.split(r"\n+", printed.strip())[0].strip(), "")


def main() -> None:
    transformers.logging.disable_progress_bar()
    follow_peers_gemma4()
    print_header("Case", "Greedy tokens", "Largest difference in the first log-probabilities")
    golden = {}
    for case in [word for word in sys.argv[1:] if word != "--golden"] or [*CASES, "SmolVLM"]:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            if case == "SmolVLM":
                check_smolvlm(Path(scratch))
            else:
                golden[case] = check_tiny(Path(scratch), case)
    if "--golden" in sys.argv:
        lines = [f"{json.dumps(case)}: {json.dumps(golden[case])}" for case in golden if " " not in case]
        (ROOT / "testdata/golden/projectors.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
