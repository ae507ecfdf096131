"""Check quantized checkpoints against the libraries that write them: `make quantized`.

Usage: quantized.py [golden] [memory] [peer]

golden  has each library pack and unpack a matrix, and saves both for the tests in testdata/golden/quantized.
memory  converts two layers of an 8B model's shape in each scheme.
peer    runs the files that keep their weights exactly in llama.cpp, beside their F32 conversions.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from common import BUILT_IN_TEXT, GGMILL, ROOT, peer_perplexity, print_header, print_row, run, shape, toy

GOLDEN = ROOT / "testdata/golden/quantized"
GROUP = 32
Tensors = dict[str, torch.Tensor]
# A layer's stored tensors, what the library unpacks them to, and the checkpoint's quantization_config.
Packed = tuple[Tensors, torch.Tensor, dict[str, Any]]


def bitsandbytes(weight: torch.Tensor, kind: str, nested: bool) -> Packed:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(weight, blocksize=64, quant_type=kind, compress_statistics=nested)
    stored = {"weight": codes, **{f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}}
    return stored, dequantize_4bit(codes, state), {"quant_method": "bitsandbytes", "load_in_4bit": True}


def round_to_grid(weight: torch.Tensor, groups: torch.Tensor, bits: int, symmetric: bool) -> list[torch.Tensor]:
    """Return a scale and a zero point for each row and group, and the weights rounded to those."""
    grouped = weight.float()[:, groups.argsort(stable=True)].reshape(len(weight), -1, GROUP)
    top = 2**bits - 1
    if symmetric:
        scales = (2 * grouped.abs().amax(-1) / top).half()
        zeros = torch.full(scales.shape, 2.0 ** (bits - 1))
    else:
        scales = ((grouped.amax(-1) - grouped.amin(-1)) / top).half()
        zeros = (-grouped.amin(-1) / scales).round().clamp(1, top)
    codes = (weight.float() / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return [scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()]


def linear(weight: torch.Tensor) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data = weight
    return layer


def gptq(weight: torch.Tensor, bits: int, symmetric: bool, scattered: bool) -> Packed:
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    rows, columns = weight.shape
    groups = (torch.randperm(columns) if scattered else torch.arange(columns)) // GROUP
    scales, zeros, rounded = round_to_grid(weight, groups, bits, symmetric)
    layer = TorchLinear(
        bits=bits, group_size=GROUP, sym=symmetric, desc_act=scattered, in_features=columns, out_features=rows
    )
    layer.pack_original(linear(rounded), scales, zeros, groups.int())
    layer.post_init()
    unpacked = layer.dequantize_weight().T
    convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=bits, group_size=GROUP))
    stored = {name: getattr(layer, name) for name in ["qweight", "qzeros", "scales", "g_idx"]}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": symmetric, "desc_act": scattered}
    return stored, unpacked, settings


def awq(weight: torch.Tensor) -> Packed:
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    scales, zeros, rounded = round_to_grid(weight, torch.arange(weight.shape[1]) // GROUP, 4, symmetric=False)
    layer = WQLinear_GEMM.from_linear(linear(rounded), 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T)
    stored = {name: getattr(layer, name) for name in ["qweight", "qzeros", "scales"]}
    unpacked = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, GROUP).T
    return stored, unpacked, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}


def compressed(weight: torch.Tensor, layout: str, **weights: object) -> Packed:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    grouped = weight.reshape(len(weight), -1, arguments.group_size or weight.shape[1])
    state = {"weight": weight}
    if layout == "nvfp4-pack-quantized":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    global_scale = state.get("weight_global_scale")
    scale, zero = calculate_qparams(grouped.amin(-1), grouped.amax(-1), arguments, global_scale=global_scale)
    compressor = BaseCompressor.get_value_from_registry(layout)
    stored = compressor.compress({**state, "weight_scale": scale, "weight_zero_point": zero}, scheme)
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": {"weights": weights}}}
    return stored, compressor.decompress(dict(stored), scheme)["weight"], settings


def integers(bits: int, symmetric: bool) -> dict[str, Any]:
    return {"num_bits": bits, "type": "int", "strategy": "group", "group_size": GROUP, "symmetric": symmetric}


NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
SCHEMES: dict[str, Callable[[torch.Tensor], Packed]] = {
    "nf4": lambda weight: bitsandbytes(weight.bfloat16(), "nf4", nested=True),
    "fp4": lambda weight: bitsandbytes(weight.half(), "fp4", nested=False),
    "gptq": lambda weight: gptq(weight, 4, symmetric=True, scattered=False),
    "gptq-act-order": lambda weight: gptq(weight, 4, symmetric=False, scattered=True),
    "gptq-3-bit": lambda weight: gptq(weight, 3, symmetric=False, scattered=False),
    "gptq-8-bit": lambda weight: gptq(weight, 8, symmetric=True, scattered=False),
    "awq": awq,
    "packed": lambda weight: compressed(weight.bfloat16(), "pack-quantized", **integers(4, symmetric=True)),
    "packed-zeros": lambda weight: compressed(weight.half(), "pack-quantized", **integers(4, symmetric=False)),
    "int8": lambda weight: compressed(weight.half(), "int-quantized", num_bits=8, type="int", strategy="channel"),
    "nvfp4": lambda weight: compressed(weight.bfloat16(), "nvfp4-pack-quantized", **NVFP4),
}


def save(tensors: Tensors, path: Path) -> None:
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)


def write_golden() -> None:
    """Save a matrix with the shape of the Llama toy's K projection, which is not square and has its rows permuted."""
    GOLDEN.mkdir(exist_ok=True)
    configs = {}
    for name, pack in SCHEMES.items():
        torch.manual_seed(0)
        stored, unpacked, configs[name] = pack(torch.randn(32, 64) / 6)
        save({**stored, "unpacked": unpacked}, GOLDEN / f"{name}.safetensors")
    (GOLDEN / "configs.json").write_text(json.dumps(configs, indent=1) + "\n")


def quantize_checkpoint(folder: Path, scheme: str) -> None:
    """Replace each projection of the checkpoint in `folder` by its form in `scheme`. Equal shapes share weights."""
    tensors = load_file(folder / "model.safetensors")
    packed: dict[torch.Size, Packed] = {}
    for name in [name for name in tensors if "proj" in name and name.endswith(".weight")]:
        weight = tensors.pop(name)
        if weight.shape not in packed:
            packed[weight.shape] = SCHEMES[scheme](weight.float())
        stored, _, settings = packed[weight.shape]
        tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in stored.items()}
    save(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))


def measure_memory(scratch: Path) -> None:
    print_header("Scheme", "convert", "Peak memory")
    for scheme in ["nf4", "gptq", "awq", "packed", "nvfp4"]:
        folder = toy(scratch / scheme, "llama", shape(4096, 14336, 2, 32, 8, 128, 320))
        quantize_checkpoint(folder, scheme)
        # A child's peak memory starts from that of its parent, which holds PyTorch. So a small one starts it.
        program = "import common, sys; print(common.cost(*sys.argv[1:]))"
        command = [GGMILL, "convert", folder, "-o", folder / "out.gguf"]
        seconds, peak = json.loads(run("env", "-C", ROOT / "tools", sys.executable, "-c", program, *command))
        print_row(scheme, f"{seconds:.1f} s", f"{peak:.0f} MiB")
        shutil.rmtree(folder)


def compare_in_peer(scratch: Path) -> None:
    """Print each kept file's perplexity over that of its F32 conversion. A lost scale changes it by several percent."""
    print_header("Family", "Scheme", "Type", "ggmill", "llama.cpp")
    sizes: dict[str, object] = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "moe_intermediate_size": 64,
        "head_dim": 64,
    }
    sizes |= {"torch_dtype": "float32"}
    net = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "shared_expert_intermediate_size": 64}
    cases = [("llama", "gptq"), ("llama", "awq"), ("qwen3", "packed"), ("qwen2", "nvfp4")]
    cases += [(family, "nvfp4") for family in ["llama", "mistral3", "qwen3", "qwen3moe", "qwen35", "qwen35moe"]]
    scoring = ["-f", BUILT_IN_TEXT, "-c", 256, "--chunks", 2]
    for family, scheme in cases:
        folder = toy(scratch / f"{family}-{scheme}", family, {**sizes, **net} if "35" in family else sizes)
        quantize_checkpoint(folder, scheme)
        kept, floats = folder / "kept.gguf", folder / "F32.gguf"
        report, _ = json.JSONDecoder().raw_decode(run(GGMILL, "convert", folder, "-o", kept, "--json"))
        run(GGMILL, "convert", folder, "-o", floats, "--outtype", "f32")
        ours = json.loads(run(GGMILL, "perplexity", "-q", "-m", kept, *scoring, "--json"))["perplexity"]
        expected = peer_perplexity("-m", floats, *scoring)
        ratios = [ours / expected, peer_perplexity("-m", kept, *scoring) / expected]
        print_row(family, scheme, report["types"][0]["type"], *(f"{ratio:.3f}" for ratio in ratios))


def main() -> None:
    parts = sys.argv[1:] or ["memory", "peer"]
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        if "golden" in parts:
            write_golden()
        if "memory" in parts:
            measure_memory(Path(scratch))
        if "peer" in parts:
            compare_in_peer(Path(scratch))


if __name__ == "__main__":
    main()
