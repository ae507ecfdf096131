//! Tests the options for particular deployments: writing for ArcLight with `--runtime arclight`, and running across
//! NUMA nodes with `--numa`.

use serde_json::json;

use crate::support::*;

#[test]
fn a_file_for_arclight_keeps_to_its_types_and_its_order_of_keys() {
    let sandbox = Sandbox::with("qwen3", json!({"num_hidden_layers": 8}));
    sandbox.ok("imatrix -m toy.gguf -c 128 --chunks 1 -o imatrix");
    sandbox.ok("quantize --override-kv qwen3.block_count=int:8 --override-kv general.architecture=str:qwen3 toy.gguf shuffled COPY");
    for (flags, embedding, down) in [("", "Q8_0", "Q4_1"), ("--runtime arclight", "F16", "Q4_0")] {
        sandbox.ok(&format!("quantize {flags} --imatrix imatrix shuffled out Q4_0"));
        assert_eq!(
            ["token_embd.weight", "blk.0.ffn_down.weight"].map(|name| sandbox.type_of("out", name)),
            [embedding, down]
        );
    }
    let keys: Vec<_> = sandbox
        .gguf("out")
        .metadata()
        .iter()
        .map(|(key, _)| key.to_owned())
        .collect();
    assert_eq!(
        keys[..4],
        [
            "general.architecture",
            "qwen3.block_count",
            "qwen3.embedding_length",
            "qwen3.attention.head_count"
        ]
    );

    for (flags, reason) in [
        ("Q4_K_M", "cannot run Q4_K_M"),
        ("Q4_0_4_4", "cannot run Q4_0_4_4"),
        ("Q4_0 --tensor-type attn_v=q5_0", "attn_v=q5_0 makes"),
        ("Q4_0 --split-max-size 1M", "split files"),
        ("Q4_0 --override-kv qwen3.rope.freq_base=float:5", "RoPE base"),
        ("Q4_0 --override-kv general.architecture=str:maple", "not maple"),
    ] {
        sandbox.refuses(
            1,
            &format!("quantize --runtime arclight toy.gguf {flags}"),
            &["ArcLight", reason],
        );
    }
    assert_mentions(
        &Sandbox::llama().ok("quantize --runtime arclight toy.gguf Q4_0").err,
        &["note:", "MiniCPM5"],
    );
}

#[test]
#[cfg(target_os = "linux")]
fn results_across_numa_nodes_equal_those_without() {
    let sandbox = Sandbox::with("ernie4_5-moe", wide());
    sandbox.ok("quantize toy.gguf q.gguf Q4_K_M");
    // The middle node has only memory.
    for (node, cpus) in [(0, "0-1023"), (1, ""), (2, "0-1023")] {
        std::fs::create_dir_all(sandbox.path(&format!("nodes/node{node}"))).unwrap();
        sandbox.write(&format!("nodes/node{node}/cpulist"), format!("{cpus}\n"));
    }
    let run = |arguments: &str| Output::of(sandbox.command(arguments).env("GGMILL_NODES_DIR", "nodes"));
    for command in [
        "validate q.gguf --base toy.gguf -c 64 --chunks 1 --json",
        "run -m q.gguf -p hi -n 5 -s 1",
        "quantize --validate -c 64 --chunks 1 toy.gguf again.gguf Q4_0",
    ] {
        let spread = run(&format!("{command} --numa tp --nodes 2 --print-binding"));
        assert_mentions(&spread.err, &["node 0: ", "part 1 of 2", "node 2: ", "part 2 of 2"]);
        assert_eq!(
            (spread.status, spread.out),
            (0, sandbox.ok(&format!("{command} --numa none")).out)
        );
    }
    assert_mentions(
        &run("run -m q.gguf -p hi --numa tp --nodes 3").err,
        &["3 NUMA nodes", "can use 2"],
    );
}
