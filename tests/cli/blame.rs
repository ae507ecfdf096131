//! Tests that `blame` agrees with really restoring tensors and names planted mistakes, and that `mend` repairs them.

use serde_json::{Value as Json, json};

use crate::support::*;

const SCORING: &str = "--base toy.gguf -c 128 --chunks 6";
/// The tensor that mistakes are planted in, by its name in the checkpoint and in a GGUF.
const PLANTED: [&str; 2] = ["model.layers.1.self_attn.o_proj.weight", "blk.1.attn_output.weight"];

/// Changes the values of a tensor, given the length of its rows.
type Change<'a> = &'a dyn Fn(&mut Vec<f32>, usize);

fn divergence(sandbox: &Sandbox, file: &str) -> f64 {
    let report = sandbox.run(&format!("validate {file} {SCORING} --json")).json();
    report["models"][0]["kld_mean"].as_f64().unwrap()
}

fn blame(sandbox: &Sandbox, file: &str) -> Json {
    sandbox.ok(&format!("blame {file} {SCORING} --json")).json()
}

/// Runs the commands with which the output of `blame` ends.
fn follow_advice(sandbox: &Sandbox, file: &str) {
    let output = sandbox.ok(&format!("blame {file} {SCORING}")).out;
    assert!(output.lines().last().unwrap().starts_with("  ggmill "), "{output}");
    for command in output.lines().filter_map(|line| line.strip_prefix("  ggmill ")) {
        sandbox.ok(&shlex::split(command).unwrap().join(" "));
    }
}

/// Returns a sandbox whose toy is in F32, so that its weights are easy to change.
fn toy_in_f32() -> Sandbox {
    let sandbox = Sandbox::with("llama", json!({"torch_dtype": "float32"}));
    sandbox.ok("convert -y toy --outtype f32 -o toy.gguf");
    sandbox
}

/// Writes `bad.gguf` in Q5_0, from the toy with `change` applied to the tensor `name`.
fn plant(sandbox: &Sandbox, name: &str, change: Change) {
    let sound = sandbox.stored();
    sandbox.edit_stored(|tensors| {
        let (_, _, shape, bytes) = tensors.iter_mut().find(|tensor| tensor.0 == name).unwrap();
        let mut values = floats(bytes);
        change(&mut values, shape[shape.len() - 1]);
        *bytes = values.iter().flat_map(|x| x.to_le_bytes()).collect();
    });
    sandbox.ok("quantize -y toy bad.gguf Q5_0");
    sandbox.store("toy/model.safetensors", &sound);
}

/// Lists the name and the kind of each fault in a report.
fn faults(report: &Json) -> Vec<[&str; 2]> {
    let tensors = report["tensors"].as_array().unwrap().iter();
    tensors
        .filter_map(|tensor| Some([tensor["name"].as_str()?, tensor["fault"].as_str()?]))
        .collect()
}

#[test]
fn measured_figures_are_those_of_restoring_and_estimates_add_up_in_every_kind_of_layer() {
    for family in ["llama", "qwen3moe", "gemma4"] {
        let sandbox = Sandbox::with(family, json!({}));
        sandbox.ok("quantize toy.gguf rounded.gguf Q4_0");
        let report = blame(&sandbox, "rounded.gguf");
        let kld = divergence(&sandbox, "rounded.gguf");
        assert!(
            (report["kld_mean"].as_f64().unwrap() / kld - 1.0).abs() < 1e-3,
            "{family}"
        );
        assert_eq!(faults(&report).len(), 0, "{family}: {report}");

        let tensors = report["tensors"].as_array().unwrap();
        let removed: Vec<f64> = tensors
            .iter()
            .map(|tensor| tensor["kld_removed"].as_f64().unwrap())
            .collect();
        assert!(
            removed.is_sorted_by(|a, b| a >= b) && tensors[0]["measured"] == true,
            "{report}"
        );
        // Choosing other experts changes the predictions in steps, which no gradient sees.
        let least = if family == "llama" { 0.7 } else { 0.3 };
        assert!(
            (least..1.4).contains(&(removed.iter().sum::<f64>() / kld)),
            "{family}: {removed:?}, of {kld}"
        );

        let name = tensors[0]["name"].as_str().unwrap();
        sandbox.ok(&format!(
            "quantize toy.gguf restored.gguf Q4_0 --tensor-type ^{name}=Q8_0"
        ));
        assert!(
            (kld - divergence(&sandbox, "restored.gguf") - removed[0]).abs() < 1e-3 * kld,
            "{family}"
        );
        let growth = sandbox.read("restored.gguf").len() - sandbox.read("rounded.gguf").len();
        assert_eq!(tensors[0]["bytes_to_restore"], growth);
    }
}

#[test]
fn the_one_coarse_tensor_is_ranked_first_drawn_and_mended_within_the_size() {
    let sandbox = Sandbox::with("llama", wide());
    sandbox.ok("quantize toy.gguf bad.gguf Q6_K --tensor-type blk.1.ffn_down=Q2_K");
    let failed = sandbox.run(&format!("validate bad.gguf {SCORING} --max-kld 0"));
    assert_mentions(&failed.err, &["ggmill blame bad.gguf --base toy.gguf"]);
    let report = sandbox
        .ok(&format!("blame bad.gguf {SCORING} --json --plot heat.svg"))
        .json();
    assert_eq!(report["tensors"][0]["name"], "blk.1.ffn_down.weight");
    assert_eq!(
        [&report["layers"][0]["name"], &report["kinds"][0]["name"]],
        ["blk.1", "ffn_down"]
    );
    let svg = String::from_utf8(sandbox.read("heat.svg")).unwrap();
    let picture = roxmltree::Document::parse(&svg).unwrap();
    assert!(
        picture
            .descendants()
            .any(|node| node.text().map(str::trim) == Some("ffn_down"))
    );

    let mended = sandbox
        .ok(&format!("mend bad.gguf out.gguf {SCORING} --add-size 25K --json"))
        .json();
    let growth = sandbox.read("out.gguf").len() - sandbox.read("bad.gguf").len();
    assert!(growth <= 25_000 && mended["added_bytes"] == growth);
    // Both sizes leave room for Q4_K or more, which has under a tenth of Q2_K's squared error.
    let limit = report["kld_mean"].as_f64().unwrap() - 0.9 * report["tensors"][0]["kld_removed"].as_f64().unwrap();
    assert!(divergence(&sandbox, "out.gguf") < limit);
    follow_advice(&sandbox, "bad.gguf");
    assert!(divergence(&sandbox, "bad-mended.gguf") < limit);
    sandbox.refuses(
        1,
        &format!("mend bad.gguf small.gguf {SCORING} --add-size 100B"),
        &["--add-size"],
    );
}

#[test]
fn each_kind_of_mistake_is_named_and_the_advice_undoes_it() {
    let sandbox = toy_in_f32();
    sandbox.ok("quantize toy sound.gguf Q5_0");
    let stored = sandbox.stored();
    let other_layer = floats(
        &stored
            .iter()
            .find(|tensor| tensor.0 == PLANTED[0].replace(".1.", ".0."))
            .unwrap()
            .3,
    );
    let noise = |values: &mut Vec<f32>, kept: f32, added: f32| {
        let (mut random, peak) = (fastrand::Rng::with_seed(0), values.iter().copied().fold(0.0, f32::max));
        for x in values {
            *x = kept * *x + added * peak * (random.f32() - 0.5);
        }
    };
    let move_all_rows_alike = |values: &mut Vec<f32>, len: usize| {
        let mut direction = values[..len].to_vec();
        noise(&mut direction, 0.0, 0.7);
        for (index, x) in values.iter_mut().enumerate() {
            *x += direction[index % len];
        }
    };
    let transpose = |values: &mut Vec<f32>, len: usize| {
        let rows = values.len() / len;
        *values = (0..values.len())
            .map(|index| values[index % rows * len + index / rows])
            .collect();
    };
    let changes: [(&str, Change); 12] = [
        ("transposed", &transpose),
        ("permuted", &|values, len| {
            *values = values.chunks(len).rev().flatten().copied().collect()
        }),
        ("permuted", &|values, len| {
            *values = values.chunks(len).flat_map(|row| row.iter().rev()).copied().collect()
        }),
        ("offset", &|values, _| {
            *values = values.iter().map(|x| x + 0.1).collect()
        }),
        ("offset", &|values, _| values.rotate_left(32)),
        ("scaled", &|values, _| {
            *values = values.iter().map(|x| x * 2.0).collect()
        }),
        ("misplaced", &|values, _| values.clone_from(&other_layer)),
        ("other_model", &|values, _| noise(values, 0.0, 1.0)),
        ("other_model", &move_all_rows_alike),
        ("other_model", &|values, _| noise(values, 1.0, 0.04)),
        ("excess_error", &|values, _| noise(values, 1.0, 0.3)),
        ("excess_error", &|values, len| values[3 * len..4 * len].fill(0.0)),
    ];
    for (kind, change) in changes {
        plant(&sandbox, PLANTED[0], change);
        assert_eq!(faults(&blame(&sandbox, "bad.gguf")), [[PLANTED[1], kind]]);
    }
    follow_advice(&sandbox, "bad.gguf");
    assert!(sandbox.tensors("bad-mended.gguf") == sandbox.tensors("sound.gguf"));
    sandbox.remove("bad-mended.gguf");

    // Converters for Gemma must add 1 to each norm, and others must not.
    plant(&sandbox, "model.norm.weight", &|values, _| {
        *values = values.iter().map(|x| x + 1.0).collect()
    });
    assert_eq!(faults(&blame(&sandbox, "bad.gguf")), [["output_norm.weight", "offset"]]);
    follow_advice(&sandbox, "bad.gguf");
    assert!(sandbox.tensors("bad-mended.gguf") == sandbox.tensors("sound.gguf"));
}

#[test]
fn a_file_that_cannot_run_is_still_blamed_and_mended() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy.gguf sound.gguf Q4_0");
    damage(&sandbox, "sound.gguf", &half::f16::NAN.to_le_bytes());

    let report = blame(&sandbox, "bad.gguf");
    assert_eq!(faults(&report), [[PLANTED[1], "not_finite"]]);
    assert!(report["kld_mean"].is_null() && report["tensors"][0]["name"] == PLANTED[1]);
    let sound = divergence(&sandbox, "sound.gguf");
    assert!((report["kld_without_faults"].as_f64().unwrap() / sound - 1.0).abs() < 1e-3);
    sandbox.ok(&format!("mend bad.gguf out.gguf {SCORING} --add-size 5K"));
    assert!(divergence(&sandbox, "out.gguf") < sound);
}

#[test]
fn only_a_key_that_changes_the_function_is_named() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy.gguf sound.gguf Q8_0");
    sandbox.ok(
        "edit sound.gguf bad.gguf --set llama.rope.freq_base=50 --set llama.context_length=999 --set general.name=X",
    );
    let report = blame(&sandbox, "bad.gguf");
    let [key] = &report["keys"].as_array().unwrap()[..] else {
        panic!("{report}");
    };
    assert_eq!(key["key"], "llama.rope.freq_base");
    let (before, sound) = (divergence(&sandbox, "bad.gguf"), divergence(&sandbox, "sound.gguf"));
    assert!((key["kld_removed"].as_f64().unwrap() / (before - sound) - 1.0).abs() < 1e-3);
    sandbox.refuses(
        1,
        &format!("mend bad.gguf x.gguf {SCORING} --add-size 1M"),
        &["llama.rope.freq_base"],
    );
    follow_advice(&sandbox, "bad.gguf");
    assert_eq!(divergence(&sandbox, "bad.gguf"), sound);

    sandbox.ok("edit bad.gguf --force --set llama.attention.head_count_kv=1");
    let report = blame(&sandbox, "bad.gguf");
    assert!(report["kld_mean"].is_null() && report["keys"][0]["key"] == "llama.attention.head_count_kv");
}

#[test]
fn a_missing_tensor_is_named_and_added() {
    let sandbox = Sandbox::llama();
    sandbox.edit_stored(|tensors| tensors.retain(|tensor| tensor.0 != "lm_head.weight"));
    sandbox.edit_json("toy/config.json", |config| config["tie_word_embeddings"] = true.into());
    sandbox.ok("quantize toy bad.gguf Q8_0");
    assert_eq!(faults(&blame(&sandbox, "bad.gguf")), [["output.weight", "missing"]]);
    follow_advice(&sandbox, "bad.gguf");
    assert!(divergence(&sandbox, "bad-mended.gguf") < 0.1 * divergence(&sandbox, "bad.gguf"));
}

/// Copies `sound` to `bad.gguf`, with the start of the planted tensor overwritten by `bytes`.
fn damage(sandbox: &Sandbox, sound: &str, bytes: &[u8]) {
    let mut file = sandbox.read(sound);
    let blocks = sandbox.gguf(sound).tensor_data(PLANTED[1]).unwrap().to_vec();
    let start = file.windows(blocks.len()).position(|window| window == blocks).unwrap();
    file[start..start + bytes.len()].copy_from_slice(bytes);
    sandbox.write("bad.gguf", file);
}

#[test]
fn a_repacked_file_is_mended_in_its_own_layout() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy.gguf plain.gguf Q4_0");
    sandbox.ok("repack plain.gguf sound.gguf --layout 8x8");
    damage(&sandbox, "sound.gguf", &half::f16::NAN.to_le_bytes());
    follow_advice(&sandbox, "bad.gguf");
    assert!(sandbox.tensors("bad-mended.gguf") == sandbox.tensors("sound.gguf"));
}

#[test]
fn rules_give_the_bytes_of_quantizing_again_and_keep_the_shards() {
    let sandbox = Sandbox::llama();
    let rules = "--tensor-type blk.1.ffn=Q8_0 --tensor-type attn_v=Q5_1";
    sandbox.ok("quantize toy.gguf plain.gguf Q4_0");
    sandbox.ok(&format!("quantize toy.gguf expected.gguf Q4_0 {rules}"));
    sandbox.ok(&format!("mend plain.gguf out.gguf --base toy {rules}"));
    assert!(sandbox.tensors("out.gguf") == sandbox.tensors("expected.gguf"));

    sandbox.ok("split plain.gguf part --split-max-tensors 12");
    sandbox.ok(&format!("mend part-00001-of-00002.gguf new --base toy {rules}"));
    sandbox.ok("merge new-00001-of-00002.gguf merged.gguf");
    assert!(sandbox.tensors("merged.gguf") == sandbox.tensors("expected.gguf"));

    // The same mend is replaced, but not by a file that fails its gate, and no other file is.
    sandbox.ok(&format!("mend plain.gguf out.gguf --base toy {rules}"));
    sandbox.refuses(
        1,
        "mend plain.gguf out.gguf --base toy --tensor-type attn_v=Q8_0",
        &["--yes"],
    );
    sandbox.refuses(
        1,
        "mend plain.gguf x.gguf --base plain.gguf --tensor-type attn_v=Q8_0",
        &["gain nothing"],
    );
    let before = sandbox.read("out.gguf");
    let gated = sandbox.run(&format!(
        "mend plain.gguf out.gguf -y {SCORING} --tensor-type ffn=Q8_0 --validate --max-kld 0"
    ));
    assert!(gated.status == 3 && sandbox.read("out.gguf") == before, "{}", gated.out);
    sandbox.refuses(
        1,
        &format!("mend plain.gguf expected.gguf --base toy {rules}"),
        &["expected.gguf", "--yes"],
    );
    sandbox.refuses(
        1,
        &format!("mend plain.gguf plain.gguf -y --base toy {rules}"),
        &["plain.gguf"],
    );
    sandbox.refuses(
        1,
        "mend plain.gguf x.gguf --base toy --tensor-type nothing=Q8_0",
        &["matches no tensor"],
    );
    sandbox.refuses(2, "mend plain.gguf x.gguf --base toy", &["--add-size"]);
}

#[test]
fn a_calibrated_file_has_no_mistakes_and_is_never_made_worse() {
    let sandbox = Sandbox::llama();
    let calibrate = "quantize --calibrate --calibration-tokens 1024 toy.gguf";
    sandbox.ok(&format!("{calibrate} calibrated.gguf Q4_0"));
    assert_eq!(faults(&blame(&sandbox, "calibrated.gguf")).len(), 0);
    // These are the two blocks of one row.
    damage(&sandbox, "calibrated.gguf", &[0; 36]);
    assert_eq!(faults(&blame(&sandbox, "bad.gguf")), [[PLANTED[1], "excess_error"]]);
    let worse = sandbox.run(&format!(
        "mend calibrated.gguf out.gguf {SCORING} --tensor-type blk=Q4_0"
    ));
    assert!(worse.status == 3 && !sandbox.path("out.gguf").exists() && sandbox.partial_files() == 0);
    sandbox.ok(&format!(
        "mend calibrated.gguf out.gguf {SCORING} --tensor-type blk=Q8_0"
    ));

    sandbox.ok(&format!("{calibrate} rescaled.gguf Q4_0 --rescale-channels"));
    for command in ["blame rescaled.gguf", "mend rescaled.gguf x.gguf --add-size 1M"] {
        sandbox.refuses(
            1,
            &format!("{command} {SCORING}"),
            &["rescaled.gguf", "rescaled its channels"],
        );
    }
}

#[test]
fn a_base_that_the_model_was_not_made_from_is_refused() {
    let sandbox = toy_in_f32();
    sandbox.ok("quantize toy.gguf rounded.gguf Q4_0");
    sandbox.refuses(1, "blame toy.gguf --base rounded.gguf", &["must be the original"]);
    sandbox.checkpoint("deeper", "llama", json!({"num_hidden_layers": 3}));
    sandbox.refuses(1, "blame rounded.gguf --base deeper", &["2 layers", "3 layers"]);
    sandbox.edit_stored(|tensors| {
        for (_, _, _, bytes) in tensors {
            bytes.as_chunks_mut::<4>().0.reverse();
        }
    });
    sandbox.refuses(
        1,
        "mend rounded.gguf x.gguf --base toy --tensor-type attn_v=Q8_0",
        &["another model"],
    );
    let output = sandbox.ok("blame rounded.gguf --base toy -c 128 --chunks 2").out;
    assert!(
        output.contains("not made from this base") && !output.contains("ggmill mend"),
        "{output}"
    );
}

#[test]
fn conversations_are_scored_as_validate_scores_them() {
    let sandbox = Sandbox::llama();
    sandbox.ok("edit toy.gguf --chat-template chatml");
    sandbox.ok("quantize toy.gguf rounded.gguf Q4_0");
    let turns = [
        "What is the time?",
        "It is noon.",
        "And tomorrow?",
        "It will be noon again, at the same time.",
    ];
    let messages: Vec<Json> = (0..4)
        .map(|turn| json!({"role": (["user", "assistant"][turn % 2]), "content": turns[turn]}))
        .collect();
    sandbox.write(
        "chats.jsonl",
        format!(
            "{}\n{}\n",
            json!({"messages": messages}),
            json!({"messages": messages[2..]})
        ),
    );
    let [blamed, validated] = ["blame", "validate"].map(|command| {
        sandbox
            .ok(&format!("{command} rounded.gguf --base toy.gguf -f chats.jsonl --json"))
            .json()
    });
    assert_eq!(blamed["tokens"], validated["tokens"]);
    let kld = validated["models"][0]["kld_mean"].as_f64().unwrap();
    assert!((blamed["kld_mean"].as_f64().unwrap() / kld - 1.0).abs() < 0.02);
    let removed = blamed["kinds"]
        .as_array()
        .unwrap()
        .iter()
        .map(|sum| sum["kld_removed"].as_f64().unwrap());
    assert!((0.5..1.6).contains(&(removed.sum::<f64>() / kld)), "{blamed}");
}

#[test]
fn the_validation_of_a_mend_reads_as_much_text_as_validate_does() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy.gguf q.gguf Q4_0");
    sandbox.write("text.txt", &include_str!("../../src/evaluate/built_in.txt")[..2000]);
    let scoring = "--base toy.gguf -f text.txt -c 32 --json";
    let mended = sandbox.ok(&format!("mend q.gguf out.gguf --add-size 4K --validate {scoring}"));
    let validated = sandbox.ok(&format!("validate out.gguf {scoring}")).json();
    assert!(validated["chunks"].as_u64().unwrap() > 16);
    assert_eq!(mended.json()["validation"]["chunks"], validated["chunks"]);
}
