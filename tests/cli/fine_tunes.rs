//! Tests checkpoints in the forms that fine-tuning tools save. The expected values are what transformers gives for the
//! same folders, as recorded by `tools/fine_tunes.py`.

use safetensors::Dtype;
use serde_json::{Value as Json, json};

use crate::support::*;

/// Writes a golden case's toy and applies its `changes`, which are keyed by file name. Null removes the file, a string
/// replaces it, and an object is merged into its JSON, where a null removes a member.
fn changed(case: &Json) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.checkpoint("toy", case["config"].as_str().unwrap(), json!({}));
    for (name, new) in case["changes"].as_object().unwrap() {
        let name = &format!("toy/{name}");
        match new {
            Json::String(text) => sandbox.write(name, text),
            Json::Object(members) => sandbox.edit_json(name, |json| {
                let json = json.as_object_mut().unwrap();
                json.extend(members.clone());
                json.retain(|_, value| !value.is_null());
            }),
            _ => sandbox.remove(name),
        }
    }
    sandbox
}

#[test]
fn rope_settings_and_a_familys_defaults_give_transformers_model() {
    for (name, case) in golden("fine_tunes/configs.json").as_object().unwrap() {
        println!("{name}");
        let sandbox = changed(case);
        sandbox.ok("convert toy --outtype f32 -o toy.gguf");
        sandbox.assert_perplexity("toy.gguf", &case["perplexity"]);
    }
}

#[test]
fn a_null_is_a_value_as_in_transformers_at_either_level() {
    for (name, case) in golden("fine_tunes/nulls.json").as_object().unwrap() {
        println!("{name}");
        let sandbox = Sandbox::new();
        sandbox.checkpoint("toy", case["config"].as_str().unwrap(), case["sizes"].clone());
        sandbox.edit_json("toy/config.json", |config| {
            let settings = case["settings"].as_object().unwrap();
            config.as_object_mut().unwrap().extend(settings.clone());
        });
        sandbox.ok("convert toy --outtype f32 -o toy.gguf");
        sandbox.assert_perplexity("toy.gguf", &case["perplexity"]);
        let architecture = sandbox.key("toy.gguf", "general.architecture").unwrap();
        let context = sandbox.key("toy.gguf", &format!("{architecture}.context_length"));
        assert_eq!(context, Some(case["context"].to_string()));

        // The outer level's own settings are often null in text_config.
        sandbox.edit_json("toy/config.json", |config| {
            let mut text = config.take();
            *config =
                json!({"architectures": text["architectures"].take(), "pad_token_id": text["pad_token_id"].take()});
            config["text_config"] = text;
        });
        sandbox.ok("convert toy --outtype f32 -o nested.gguf");
        assert!(sandbox.read("nested.gguf") == sandbox.read("toy.gguf"));
    }
    let sandbox = Sandbox::new();
    sandbox.checkpoint("toy", "qwen3moe", json!({"norm_topk_prob": null}));
    sandbox.refuses(1, "convert toy", &["norm_topk_prob is null"]);
}

#[test]
fn a_setting_that_gguf_cannot_carry_is_refused_by_name() {
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "beta_fast": 8});
    for (config, members, name) in [
        ("qwen3", json!({"rope_scaling": yarn}), "beta_fast"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("llama", json!({"model_type": "ernie4_5"}), "model_type"),
        ("qwen3moe", json!({"norm_topk_prob": false}), "norm_topk_prob"),
    ] {
        let sandbox = changed(&json!({"config": config, "changes": {"config.json": members}}));
        sandbox.refuses(1, "convert toy", &["config.json", name]);
    }
}

#[test]
fn a_setting_that_matters_only_at_times_gets_a_note() {
    for (file, members, name) in [
        (
            "config.json",
            json!({"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
            "dynamic",
        ),
        (
            "config.json",
            json!({"model_type": "mistral", "sliding_window": 64}),
            "sliding_window",
        ),
        ("config.json", json!({"model_type": "olmo"}), "olmo"),
    ] {
        let sandbox = changed(&json!({"config": "llama", "changes": {file: members}}));
        assert_mentions(&sandbox.ok("convert toy").err, &["note:", name]);
    }
}

#[test]
fn the_config_may_name_the_weights_and_they_may_be_f64() {
    let sandbox = Sandbox::with("llama", json!({"torch_dtype": "float32"}));
    let mut tensors = sandbox.stored();
    for (_, dtype, _, bytes) in &mut tensors {
        *dtype = Dtype::F64;
        *bytes = bytes
            .as_chunks()
            .0
            .iter()
            .flat_map(|&x| f64::from(f32::from_le_bytes(x)).to_le_bytes())
            .collect();
    }
    tensors.push(("v_head.summary.bias".into(), Dtype::F32, vec![1], vec![0; 4]));
    sandbox.store("toy/tuned.safetensors", &tensors);
    sandbox.edit_stored(|tensors| tensors[0].3.fill(0));
    sandbox.edit_json("toy/config.json", |config| {
        config["transformers_weights"] = json!("tuned.safetensors")
    });
    sandbox.converts_as_before();
}

#[test]
fn added_tokens_have_transformers_ids_whichever_file_lists_them() {
    for (name, case) in golden("fine_tunes/tokenizers.json").as_object().unwrap() {
        let sandbox = changed(case);
        sandbox.ok("convert toy -o toy.gguf");
        assert_eq!(sandbox.ids("toy.gguf"), case["ids"], "{name}");
        assert_eq!(
            sandbox.key("toy.gguf", "tokenizer.ggml.eos_token_id"),
            Some(case["eos"].to_string()),
            "{name}"
        );
    }
}

#[test]
fn an_added_token_without_a_row_can_be_dropped() {
    let sandbox = Sandbox::with("llama", json!({"vocab_size": 284}));
    sandbox.edit_json("toy/tokenizer.json", |json| {
        json["added_tokens"]
            .as_array_mut()
            .unwrap()
            .push(json!({"id": 284, "content": "<pad>", "special": true}))
    });
    sandbox.edit_json("toy/tokenizer_config.json", |json| json["pad_token"] = json!("<pad>"));
    sandbox.refuses(1, "convert toy", &["\"<pad>\" (284)", "--drop-extra-tokens"]);
    assert_mentions(
        &sandbox.ok("convert toy --drop-extra-tokens -o out.gguf").err,
        &["left out", "<pad>"],
    );
    assert!(sandbox.read("out.gguf") == sandbox.read("toy.gguf"));
}

#[test]
fn torch_archives_give_the_same_model_and_run_no_code() {
    let sandbox = Sandbox::with("llama", golden("fine_tunes/archives.json")["settings"].take());
    sandbox.remove("toy/model.safetensors");
    for form in ["legacy", "zip"] {
        let bytes = std::fs::read(format!("testdata/golden/fine_tunes/{form}.bin")).unwrap();
        sandbox.write("toy/pytorch_model.bin", &bytes);
        sandbox.converts_as_before();
        sandbox.write("toy/pytorch_model.bin", &bytes[..bytes.len() - 100]);
        sandbox.refuses(1, "convert toy", &["pytorch_model.bin", "cut short"]);
    }
    // Unpickled, this would make a file, which `refuses` would see.
    sandbox.write(
        "toy/pytorch_model.bin",
        b"\x80\x02cos\nsystem\nX\x09\0\0\0touch ran\x85R.",
    );
    sandbox.refuses(1, "convert toy", &["pytorch_model.bin"]);
}

#[test]
fn weight_files_are_found_without_an_index() {
    let sandbox = Sandbox::llama();
    let tensors = sandbox.stored();
    let store_as = |stem: &str| {
        for (half, number) in tensors.chunks(tensors.len().div_ceil(2)).zip(1..) {
            sandbox.store(&format!("toy/{stem}-0000{number}-of-00002.safetensors"), half);
        }
    };
    sandbox.remove("toy/model.safetensors");
    store_as("consolidated");
    sandbox.converts_as_before();
    store_as("other");
    sandbox.refuses(1, "convert toy", &["could be any of", "consolidated", "other"]);
    store_as("model");
    sandbox.converts_as_before();
    sandbox.remove("toy/model-00002-of-00002.safetensors");
    sandbox.refuses(1, "convert toy", &["number 2 is missing"]);
}

#[test]
fn an_infinite_setting_is_refused_by_name() {
    for key in ["rms_norm_eps", "rope_theta"] {
        let sandbox = Sandbox::llama();
        sandbox.edit_json("toy/config.json", |config| config[key] = json!(1e39));
        sandbox.refuses(1, "convert toy", &["config.json", key, "too large"]);
    }
}

#[test]
fn other_tools_spellings_of_names_are_understood() {
    for prefix in ["module.", "_orig_mod.", "module._orig_mod.", "base_model.model."] {
        let sandbox = Sandbox::llama();
        sandbox.edit_stored(|tensors| {
            for (name, ..) in tensors {
                name.insert_str(0, prefix);
            }
        });
        sandbox.converts_as_before();
    }

    // MLX stacks the experts.
    let sandbox = Sandbox::with("qwen3moe", json!({}));
    sandbox.edit_stored(|tensors| {
        for part in ["gate", "up", "down"] {
            let ending = format!(".{part}_proj.weight");
            let is_expert = |tensor: &mut Stored| tensor.0.contains("1.mlp.experts.") && tensor.0.ends_with(&ending);
            let mut experts: Vec<_> = tensors.extract_if(.., is_expert).collect();
            experts.sort_by(|a, b| a.0.cmp(&b.0));
            let shape = [&[experts.len()], &experts[0].2[..]].concat();
            let bytes = experts.iter().flat_map(|expert| expert.3.clone()).collect();
            tensors.push((
                format!("model.layers.1.mlp.switch_mlp{ending}"),
                experts[0].1,
                shape,
                bytes,
            ));
        }
    });
    sandbox.converts_as_before();
}

#[test]
fn fp8_from_compressed_tensors_has_a_scale_for_each_row() {
    let sandbox = Sandbox::llama();
    let name = "model.layers.0.self_attn.o_proj.weight";
    let label = json!({"quant_method": "compressed-tensors", "format": "float-quantized"});
    sandbox.edit_json("toy/config.json", |config| config["quantization_config"] = label);
    sandbox.edit_stored(|tensors| {
        tensors.retain(|tensor| tensor.0 != name);
        // In E4M3, these are 1 and -3.
        tensors.push((name.into(), Dtype::F8_E4M3, vec![64, 64], [0x38, 0xc4].repeat(2048)));
        let scales = (0..64).flat_map(|row| (row as f32).to_le_bytes()).collect();
        tensors.push((format!("{name}_scale"), Dtype::F32, vec![64, 1], scales));
    });
    sandbox.ok("convert toy --outtype f32 -o out.gguf");
    let expected: Vec<_> = (0..4096)
        .flat_map(|at| ([1.0, -3.0][at % 2] * (at / 64) as f32).to_le_bytes())
        .collect();
    assert!(
        sandbox
            .gguf("out.gguf")
            .tensor_data("blk.0.attn_output.weight")
            .unwrap()
            == expected
    );
}

#[test]
fn a_forks_type_with_another_block_size_is_shown_and_explained() {
    let sandbox = Sandbox::with("llama", wide());
    sandbox.ok("quantize --pure toy.gguf q.gguf Q4_0");
    // The id follows a matrix's name, its number of dimensions and their two sizes. Q8_0 would need more bytes.
    let mut bytes = sandbox.read("q.gguf");
    let name = b"blk.0.attn_q.weight";
    let at = bytes.windows(name.len()).position(|window| window == name).unwrap();
    bytes[at + name.len() + 20] = 8;
    sandbox.write("fork.gguf", bytes);
    let output = sandbox.ok("inspect fork.gguf");
    assert_mentions(
        &(output.out + &output.err),
        &["llama.block_count", "blk.0.attn_q.weight", "fork"],
    );
    sandbox.refuses(1, "run -m fork.gguf -p hi", &["fork.gguf", "blk.0.attn_q.weight"]);
}
