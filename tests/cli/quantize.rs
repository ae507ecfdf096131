//! Tests `quantize` without calibration: that its files match llama-quantize's, and how it treats type overrides,
//! importance matrices and bad input.

use serde_json::json;

use crate::support::*;

/// Quantizes each of the toys that are `wanted` in every way that has a golden digest, at 1, 2 and 5 threads in turn.
fn assert_golden_files(file: &str, wanted: impl Fn(&str) -> bool) {
    let sandbox = Sandbox::new();
    let mut cases = golden(file);
    let cases = cases.as_object_mut().unwrap();
    for (name, toy) in cases
        .remove("toys")
        .unwrap()
        .as_object()
        .unwrap()
        .iter()
        .filter(|(name, _)| wanted(name))
    {
        sandbox.checkpoint(name, toy["config"].as_str().unwrap(), toy["settings"].clone());
        sandbox.ok(&format!(
            "convert {name} -o {name}.gguf --outtype {}",
            toy["outtype"].as_str().unwrap()
        ));
    }
    for name in ["wide.imatrix.gguf", "wide.imatrix.dat", "experts.imatrix.gguf"] {
        sandbox.copy_golden(name);
    }
    cases.retain(|case, _| wanted(case.split(' ').next().unwrap()));
    assert!(!cases.is_empty());
    let mut differing = Vec::new();
    for ((case, digest), threads) in cases.iter().zip([1, 2, 5].iter().cycle()) {
        let words: Vec<_> = case.split(' ').collect();
        let [toy, flags @ .., ty] = &words[..] else {
            panic!("{case}")
        };
        let flags = flags.join(" ");
        sandbox.ok(&format!(
            "quantize -y --force {flags} {toy}.gguf out.gguf {ty} {threads}"
        ));
        if sha256(&sandbox.read("out.gguf")) != *digest {
            differing.push(case);
        }
    }
    assert_eq!(differing, [""; 0]);
}

#[test]
fn whole_files_are_llama_quantizes() {
    assert_golden_files("quantize.json", |toy| toy != "extreme");
}

#[test]
fn each_familys_files_are_llama_quantizes() {
    assert_golden_files("families.json", |_| true);
}

/// This test is separate from the others, so that it can run alone under emulation.
#[test]
fn files_of_weights_that_are_hard_to_round_are_llama_quantizes() {
    assert_golden_files("quantize.json", |toy| toy == "extreme");
}

#[test]
fn a_checkpoint_gives_the_same_file_as_its_conversion() {
    let sandbox = Sandbox::with("llama3", wide());
    sandbox.ok("quantize toy q4_k");
    sandbox.ok("quantize toy.gguf 15 2");
    assert!(sandbox.read("toy-Q4_K_M.gguf") == sandbox.read("ggml-model-Q4_K_M.gguf"));
}

#[test]
fn a_type_that_cannot_be_written_is_refused_by_name() {
    let sandbox = Sandbox::llama();
    sandbox.refuses(2, "quantize toy.gguf iq1_s", &["cannot write IQ1_S", "Q4_K_M"]);
    sandbox.refuses(2, "quantize toy.gguf out.gguf 39", &["cannot write NVFP4"]);
    sandbox.refuses(2, "quantize toy.gguf IQ3", &["not a type"]);
    sandbox.refuses(2, "quantize --tensor-type attn=q1_0 toy.gguf Q4_0", &["q1_0", "Q6_K"]);
}

/// Each tensor's name and values, in order of name.
type Decoded = Vec<(String, Vec<f32>)>;

/// Dequantizes every tensor of `file` to F32.
fn decoded(sandbox: &Sandbox, file: &str) -> Decoded {
    sandbox.ok(&format!("quantize --allow-requantize {file} floats.gguf F32"));
    let tensors = sandbox.tensors("floats.gguf");
    sandbox.remove("floats.gguf");
    tensors
        .into_iter()
        .map(|(name, bytes)| (name, floats(&bytes)))
        .collect()
}

/// Returns the sum over matrices of the squared error divided by the squared weights, with both weighted by the
/// importance of their columns.
fn weighted_error(original: &Decoded, quantized: &Decoded, imatrix: &ggmill::gguf::Gguf) -> f64 {
    let mut sum = 0.0;
    for ((name, exact), (_, rounded)) in original.iter().zip(quantized) {
        let sums_name = format!("{name}.in_sum2");
        let Some(info) = imatrix.tensors().iter().find(|info| info.name() == sums_name) else {
            continue;
        };
        let importance = floats(imatrix.tensor_data(&sums_name).unwrap());
        let row_len = info.shape()[0];
        let expert_len = exact.len() / (importance.len() / row_len);
        let (mut error, mut energy) = (0.0, 0.0);
        for (i, (&x, &y)) in exact.iter().zip(rounded).enumerate() {
            let weight = f64::from(importance[i / expert_len * row_len + i % row_len]);
            error += weight * f64::from(x - y).powi(2);
            energy += weight * f64::from(x).powi(2);
        }
        sum += error / energy;
    }
    sum
}

#[test]
fn codebook_files_have_llama_quantizes_types_and_less_error() {
    let sandbox = Sandbox::new();
    let toys = &golden("quantize.json")["toys"];
    let mut originals = std::collections::HashMap::new();
    for name in ["wide", "experts"] {
        sandbox.checkpoint(
            name,
            toys[name]["config"].as_str().unwrap(),
            toys[name]["settings"].clone(),
        );
        sandbox.ok(&format!("convert {name} -o {name}.gguf --outtype f16"));
        sandbox.copy_golden(&format!("{name}.imatrix.gguf"));
        originals.insert(name, decoded(&sandbox, &format!("{name}.gguf")));
    }
    for (case, peer) in golden("codebooks.json").as_object().unwrap() {
        let (name, ty) = case.split_once(' ').unwrap();
        sandbox.ok(&format!(
            "quantize -y --imatrix {name}.imatrix.gguf {name}.gguf out.gguf {ty}"
        ));
        let file = sandbox.gguf("out.gguf");
        let types: Vec<_> = file
            .tensors()
            .iter()
            .map(|info| info.tensor_type().to_string())
            .collect();
        assert_eq!(types.join(" "), peer["types"], "{case}");
        let imatrix = sandbox.gguf(&format!("{name}.imatrix.gguf"));
        let error = weighted_error(&originals[name], &decoded(&sandbox, "out.gguf"), &imatrix);
        let ratio = error / peer["error"].as_f64().unwrap();
        // No search could halve the error, so that would be a fault in the measure.
        assert!((0.5..1.0).contains(&ratio), "{case}: {ratio}");
    }
}

#[test]
fn the_smallest_types_need_to_know_which_weights_matter() {
    let mut settings = wide();
    settings["num_hidden_layers"] = json!(1);
    let sandbox = Sandbox::with("llama", settings);
    for ty in ["IQ2_XS", "IQ3_XXS", "Q2_K_S"] {
        sandbox.refuses(
            1,
            &format!("quantize toy.gguf {ty}"),
            &["blk.0.", "--imatrix", "--calibrate"],
        );
        sandbox.ok(&format!("quantize --dry-run toy.gguf {ty}"));
    }
    sandbox.ok("quantize --force toy.gguf plain.gguf IQ2_XS");
    sandbox.ok("quantize --calibrate --calibration-tokens 512 toy.gguf calibrated.gguf IQ2_XS");
    let query = |file| sandbox.gguf(file).tensor_data("blk.0.attn_q.weight").unwrap().to_vec();
    assert!(query("plain.gguf") != query("calibrated.gguf"));
    let report = sandbox
        .ok("validate plain.gguf calibrated.gguf --base toy.gguf -c 128 --chunks 4 --json")
        .json();
    assert!(report["models"][1]["kld_mean"].as_f64().unwrap() < report["models"][0]["kld_mean"].as_f64().unwrap());
    sandbox.ok("quantize --allow-requantize calibrated.gguf back.gguf Q8_0");
}

#[test]
fn substituted_types_are_reported_and_strict_refuses_them() {
    for (width, used) in [(288, "Q5_0"), (896, "Q5_0"), (14, "F16")] {
        let sandbox = Sandbox::with("llama", json!({"hidden_size": width}));
        let summary = sandbox.ok("quantize toy.gguf out.gguf Q4_K_M").out;
        assert_mentions(
            &summary,
            &[
                &format!("Substituted {used} for Q4_K"),
                "% of weights)",
                "bits per weight",
            ],
        );
        assert_eq!(sandbox.type_of("out.gguf", "blk.0.attn_q.weight"), used);
        sandbox.refuses(
            1,
            "quantize --strict toy.gguf strict.gguf Q4_K_M",
            &["--strict", &format!("rows of {width}")],
        );
    }
}

#[test]
fn an_explicit_rule_always_wins_and_the_plan_names_it() {
    let sandbox = Sandbox::llama();
    sandbox.write("rules.txt", "\u{feff}ffn_up=q5_1\r\n");
    for base in ["Q4_0", "Q8_0 --pure", "F16", "COPY"] {
        let command = format!(
            "quantize --tensor-type attn_v=q5_0 --tensor-type-file rules.txt --output-tensor-type f32 toy.gguf out.gguf {base}"
        );
        let plan = sandbox.ok(&format!("{command} --dry-run")).out;
        assert!(!sandbox.path("out.gguf").exists());
        sandbox.ok(&command);
        let types = ["blk.1.attn_v.weight", "blk.0.ffn_up.weight", "output.weight"]
            .map(|name| sandbox.type_of("out.gguf", name));
        assert_eq!(types, ["Q5_0", "Q5_1", "F32"]);
        assert_mentions(
            &plan,
            &[
                "--tensor-type attn_v=q5_0",
                "never quantized",
                &format!("({} bytes)", sandbox.read("out.gguf").len()),
            ],
        );
        sandbox.remove("out.gguf");
    }
    sandbox.refuses(
        1,
        "quantize --tensor-type atn_v=q5_0 toy.gguf Q4_0",
        &["atn_v=q5_0 matches no tensor"],
    );
}

#[test]
fn tq2_0_takes_only_ternary_weights_and_keeps_them_exactly() {
    let sandbox = Sandbox::with("llama", wide());
    sandbox.refuses(1, "quantize toy.gguf out.gguf TQ2_0", &["not ternary", "--force"]);
    sandbox.refuses(1, "convert toy --outtype tq2_0", &["not ternary", "--force"]);

    let mut settings = wide();
    settings["toy_ternary"] = json!(true);
    sandbox.checkpoint("ternary", "maple", settings);
    sandbox.ok("convert ternary --outtype f32 -o exact.gguf");
    sandbox.ok("quantize ternary out.gguf TQ2_0");
    sandbox.refuses(1, "quantize out.gguf back.gguf F32", &["--allow-requantize"]);
    sandbox.ok("quantize --allow-requantize out.gguf back.gguf F32");
    assert_eq!(sandbox.type_of("out.gguf", "blk.2.ffn_down_exps.weight"), "TQ2_0");
    let layers = |file| {
        sandbox
            .tensors(file)
            .into_iter()
            .filter(|(name, _)| name.starts_with("blk."))
            .collect::<Vec<_>>()
    };
    assert!(layers("back.gguf") == layers("exact.gguf"));
}

#[test]
fn values_that_a_type_cannot_hold_are_refused_with_their_position() {
    let sandbox = Sandbox::llama();
    let set = |tensor: &str, index: usize, value: f32| {
        sandbox.edit_stored(|tensors| {
            let bytes = &mut tensors.iter_mut().find(|stored| stored.0 == tensor).unwrap().3;
            bytes[2 * index..][..2].copy_from_slice(&half::bf16::from_f32(value).to_le_bytes());
        });
    };
    set("model.layers.1.mlp.up_proj.weight", 3 * 64 + 5, 1e6);
    sandbox.refuses(
        1,
        "quantize toy Q4_0",
        &[
            "model.safetensors",
            "blk.1.ffn_up.weight",
            "row 3, column 5",
            "too large",
        ],
    );
    sandbox.refuses(1, "convert toy --outtype f16", &["row 3, column 5", "BF16"]);
    sandbox.ok("convert toy -o large.gguf");
    for value in [f32::NAN, f32::INFINITY] {
        set("model.layers.1.mlp.up_proj.weight", 3 * 64 + 5, value);
        for command in ["convert toy", "quantize toy Q8_0"] {
            sandbox.refuses(1, command, &["blk.1.ffn_up.weight", "row 3, column 5"]);
        }
        sandbox.refuses(
            1,
            "validate toy --base toy.gguf --chunks 1",
            &["toy", "NaN or infinite"],
        );
    }
}

#[test]
fn an_imatrix_is_compared_with_the_model_first() {
    let sandbox = Sandbox::llama();
    sandbox.ok("imatrix -m toy.gguf -c 128 --chunks 1 -o two.gguf");
    sandbox.checkpoint("deeper", "llama", json!({"num_hidden_layers": 3}));
    assert_mentions(
        &sandbox.ok("quantize --imatrix two.gguf deeper Q4_0").err,
        &["covers 14 of 21", "blk.2.attn_k.weight"],
    );
    sandbox.copy_golden("wide.imatrix.dat");
    sandbox.refuses(
        1,
        "quantize --imatrix wide.imatrix.dat toy.gguf Q4_0",
        &["wide.imatrix.dat", "256 values", "needs 64"],
    );
    sandbox.refuses(
        1,
        "quantize --imatrix toy/config.json toy.gguf Q4_0",
        &["config.json", "importance matrix", "it starts with"],
    );
}

#[test]
fn an_imatrix_entry_with_no_data_counts_all_columns_alike_and_a_damaged_one_is_refused() {
    let sandbox = Sandbox::llama();
    sandbox.ok("imatrix -m toy.gguf -c 128 --chunks 1 -o imatrix");
    let header = sandbox.ok("inspect imatrix --json").json();
    let original = sandbox.read("imatrix");
    let fill = |suffix: &str, value: f32| {
        let tensor = &header["tensors"][format!("blk.0.attn_q.weight.{suffix}")];
        let [start, len] = ["data_offset", "bytes"].map(|member| tensor[member].as_u64().unwrap() as usize);
        let mut bytes = original.clone();
        bytes[start..][..len].copy_from_slice(&value.to_le_bytes().repeat(len / 4));
        sandbox.write("changed", bytes);
    };
    let quantize = "quantize --imatrix changed toy.gguf out.gguf Q4_0";
    // A sum of 128 over 128 tokens is an importance of 1.
    fill("in_sum2", 128.0);
    assert_eq!(sandbox.ok(quantize).err, "");
    let alike = sandbox.read("out.gguf");
    for suffix in ["in_sum2", "counts"] {
        fill(suffix, 0.0);
        assert_mentions(&sandbox.ok(quantize).err, &["no data", "blk.0.attn_q.weight"]);
        assert!(sandbox.read("out.gguf") == alike);
        for value in [-1.0, f32::NAN, f32::INFINITY] {
            fill(suffix, value);
            sandbox.refuses(1, quantize, &["changed", "blk.0.attn_q.weight"]);
            assert_eq!(sandbox.run("check changed").status, 3);
        }
    }
}

#[test]
fn split_keys_are_written_anew_on_every_output() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize --split-max-size 70K toy.gguf part.gguf COPY");
    sandbox.ok("quantize part-00001-of-00004.gguf joined.gguf Q4_0");
    sandbox.ok("quantize toy.gguf direct.gguf Q4_0");
    assert!(sandbox.read("joined.gguf") == sandbox.read("direct.gguf"));

    sandbox.ok("quantize --keep-split part-00001-of-00004.gguf kept.gguf Q4_0");
    assert_eq!(sandbox.key("kept-00003-of-00004.gguf", "split.no").unwrap(), "2");
    let judged = sandbox
        .ok("validate kept-00001-of-00004.gguf --base direct.gguf --chunks 1 --json")
        .json();
    assert_eq!(judged["models"][0]["kld_mean"], 0.0);

    sandbox.refuses(1, "quantize part-00002-of-00004.gguf Q4_0", &["give the first"]);
    sandbox.remove("part-00003-of-00004.gguf");
    sandbox.refuses(
        1,
        "quantize part-00001-of-00004.gguf Q4_0",
        &["part-00003-of-00004.gguf", "(os error 2)"],
    );
}

#[test]
fn any_architecture_is_quantized_at_its_own_alignment() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize --override-kv general.architecture=str:novel --override-kv general.alignment=int:128 toy.gguf novel.gguf COPY");
    sandbox.ok("quantize --override-kv novel.shift=int:-4 novel.gguf out.gguf Q8_0");
    sandbox.ok("quantize toy.gguf usual.gguf Q8_0");
    assert!(sandbox.tensors("out.gguf") == sandbox.tensors("usual.gguf"));
    assert_eq!(sandbox.key("out.gguf", "novel.shift").unwrap(), "-4");
    sandbox.refuses(
        1,
        "run -m out.gguf -p hi",
        &["out.gguf", "unknown model family \"novel\""],
    );
}

#[test]
fn pruning_also_shortens_the_settings_that_go_by_layer() {
    let sandbox = Sandbox::with("spark2_5", json!({}));
    sandbox.ok("quantize --prune-layers 0 toy.gguf out.gguf Q8_0");
    assert_eq!(
        sandbox
            .ok("inspect out.gguf --key spark2_5.attention.sliding_window_pattern")
            .json(),
        json!([false, true])
    );
    let norm = |file, layer| {
        sandbox
            .gguf(file)
            .tensor_data(&format!("blk.{layer}.attn_norm.weight"))
            .map(<[u8]>::to_vec)
    };
    assert_eq!(
        [0, 1, 2].map(|layer| norm("out.gguf", layer)),
        [1, 2, 3].map(|layer| norm("toy.gguf", layer))
    );
    sandbox.ok("run -m out.gguf -p hi -n 1");
    sandbox.refuses(1, "quantize --prune-layers 3 toy.gguf Q8_0", &["no layer 3"]);
}

#[test]
fn a_missing_or_misplaced_type_is_named_as_the_mistake() {
    let sandbox = Sandbox::llama();
    for arguments in ["toy.gguf out.gguf", "toy.gguf Q4_0 out.gguf", "Q4_0 toy.gguf out.gguf"] {
        sandbox.refuses(
            2,
            &format!("quantize {arguments}"),
            &["TYPE is missing", "SOURCE [OUTPUT] TYPE"],
        );
    }
    sandbox.refuses(
        2,
        "quantize toy.gguf Q4_0 Q8_0",
        &["\"Q8_0\" is not a number of threads"],
    );
}
