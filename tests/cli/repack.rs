//! Tests `repack`, which interleaves the rows of Q4_0 matrices, and running the files that it writes.

use serde_json::json;

use crate::support::*;

/// Each layout's name, the rows that it interleaves, the bytes taken from a row at a time, and its file type's id.
const LAYOUTS: [(&str, usize, usize, &str); 3] = [("4x4", 4, 4, "33"), ("4x8", 4, 8, "34"), ("8x8", 8, 8, "35")];

/// Creates a sandbox with a toy and its pure Q4_0 quantization, in the file `plain`.
fn quantized(family: &str, settings: serde_json::Value) -> Sandbox {
    let sandbox = Sandbox::with(family, settings);
    sandbox.ok("quantize --pure toy.gguf plain Q4_0");
    sandbox
}

/// Interleaves Q4_0 rows as the format's description says, as a reference. Each row is two blocks of 18 bytes: an F16
/// scale and 16 bytes of nibbles, whose top bits the XOR with 0x88 flips.
fn documented(plain: &[u8], rows: usize, bytes: usize) -> Vec<u8> {
    let mut records = Vec::new();
    for (group, column) in plain.chunks(rows * 36).flat_map(|group| [(group, 0), (group, 18)]) {
        records.extend(group.chunks(36).flat_map(|row| &row[column..column + 2]));
        records.extend(
            (0..16 * rows)
                .map(|k| group[k / bytes % rows * 36 + column + 2 + k / (rows * bytes) * bytes + k % bytes] ^ 0x88),
        );
    }
    records
}

#[test]
fn each_layout_has_the_documented_bytes_and_converts_to_any_other() {
    let sandbox = quantized("qwen3moe", json!({}));
    for (layout, rows, bytes, file_type) in LAYOUTS {
        let output = sandbox.ok(&format!("repack plain {layout} --layout {layout}"));
        assert_mentions(
            &(output.out + &output.err),
            &[
                "15 tensors",
                "left plain: 1 embedding\n",
                "not in today's llama.cpp",
                "--layout plain",
            ],
        );
        assert_eq!(sandbox.key(layout, "general.file_type").unwrap(), file_type);
        for name in ["blk.0.attn_k.weight", "blk.1.ffn_up_exps.weight"] {
            assert_eq!(sandbox.type_of(layout, name), format!("Q4_0_{rows}_{bytes}"));
            assert!(
                sandbox.gguf(layout).tensor_data(name).unwrap()
                    == documented(sandbox.gguf("plain").tensor_data(name).unwrap(), rows, bytes)
            );
        }
        sandbox.ok(&format!("quantize -y --pure toy.gguf direct Q4_0_{rows}_{bytes}"));
        assert!(sandbox.read("direct") == sandbox.read(layout));
    }
    for (from, to) in ["4x4", "4x8", "8x8"]
        .into_iter()
        .flat_map(|from| ["plain", "4x4", "4x8", "8x8"].map(|to| (from, to)))
    {
        sandbox.ok(&format!("repack -y {from} out --layout {to}"));
        assert!(sandbox.read("out") == sandbox.read(to), "{from} to {to}");
    }
    assert_mentions(
        &sandbox.ok("inspect 4x8").out,
        &["not in today's llama.cpp", "--layout plain"],
    );
    sandbox.refuses(1, "repack toy.gguf other", &["no Q4_0 tensor"]);
}

#[test]
fn matrices_whose_rows_do_not_divide_stay_plain() {
    let sandbox = quantized("spark2_5", json!({"num_attention_heads": 6}));
    assert_mentions(
        &sandbox.ok("repack -y plain out --layout 4x4").out,
        &["3 whose rows do not divide"],
    );
    assert_eq!(sandbox.type_of("out", "blk.0.attn_gate.weight"), "Q4_0");
}

#[test]
fn a_repacked_file_computes_exactly_what_the_plain_one_does() {
    for family in ["qwen3moe", "spark2_5"] {
        let sandbox = quantized(family, json!({}));
        let text = |file: &str| sandbox.ok(&format!("run -m {file} -p hi -n 20 -s 1")).out;
        for layout in ["4x4", "4x8", "8x8", "auto"] {
            sandbox.ok(&format!("repack -y plain out --layout {layout}"));
            sandbox.ok("validate out --base plain -c 64 --chunks 1 --max-kld 0");
            assert_eq!(text("out"), text("plain"));
        }
    }
}
