//! Tests running, merging and converting LoRA adapters that PEFT saved. The expected perplexities are PEFT's own.

use serde_json::{Value as Json, json};

use crate::support::*;

/// Creates a sandbox with the base model as `toy` and `toy.gguf` and the named golden adapter as `adapter`. Also
/// returns that adapter's expected values.
fn with_adapter(name: &str) -> (Sandbox, Json) {
    let case = golden("fine_tunes/adapters.json")[name].take();
    let sandbox = Sandbox::with(case["config"].as_str().unwrap(), case["settings"].clone());
    sandbox.copy_adapter(name, "adapter");
    (sandbox, case)
}

#[test]
fn every_kind_of_adapter_runs_and_merges_as_in_peft() {
    for name in golden("fine_tunes/adapters.json").as_object().unwrap().keys() {
        let (sandbox, case) = with_adapter(name);
        println!("{name}");
        sandbox.assert_perplexity("toy", &case["base"]);
        sandbox.ok("convert adapter --outtype f32 -o merged.gguf");
        for model in ["merged.gguf", "adapter", "toy.gguf --lora adapter"] {
            sandbox.assert_perplexity(model, &case["perplexity"]);
        }
        sandbox.ok("check adapter");
    }
}

#[test]
fn a_gguf_adapter_gives_the_same_model_or_is_refused_by_kind() {
    for name in ["lora", "ranks", "ends", "gemma4", "experts"] {
        let (sandbox, case) = with_adapter(name);
        sandbox.ok("convert adapter --adapter-only -o lora.gguf");
        sandbox.ok("convert lora.gguf --base-model toy.gguf --outtype f32 -o merged.gguf");
        for model in ["toy.gguf --lora lora.gguf", "toy --lora lora.gguf", "merged.gguf"] {
            sandbox.assert_perplexity(model, &case["perplexity"]);
        }
    }
    for (name, cause) in [
        ("dora", "DoRA"),
        ("tied-head", "saved modules"),
        ("tied-ends", "the two are one"),
        ("biases", "bias"),
    ] {
        with_adapter(name)
            .0
            .refuses(1, "convert adapter --adapter-only", &[cause, "merge it"]);
    }
}

#[test]
fn a_gguf_adapter_has_llama_cpps_keys_and_is_no_model() {
    let (sandbox, _) = with_adapter("lora");
    sandbox.ok("convert adapter --adapter-only --outtype f16");
    let file = "adapter-F16-LoRA.gguf";
    let keys = [
        "general.type",
        "general.architecture",
        "adapter.type",
        "adapter.lora.alpha",
    ];
    assert_eq!(
        keys.map(|key| sandbox.key(file, key).unwrap()),
        ["adapter", "llama", "lora", "3"]
    );
    assert_eq!(sandbox.type_of(file, "blk.1.attn_k.weight.lora_b"), "F16");
    assert_mentions(&sandbox.ok(&format!("check {file}")).out, &["an adapter", "no faults"]);
    sandbox.refuses(
        1,
        &format!("run -m {file} -p hi"),
        &["it is an adapter", "--base-model"],
    );
    sandbox.refuses(
        1,
        "run -m toy --lora toy.gguf -p hi",
        &["toy.gguf", "not a LoRA adapter"],
    );
}

#[test]
fn scales_multiply_and_adapters_add_up() {
    let (sandbox, case) = with_adapter("lora");
    for (flags, expected) in [
        ("--lora-scaled adapter:0.5", "at_half_scale"),
        ("--lora-scaled adapter 0.5", "at_half_scale"),
        ("--lora-scaled adapter 0", "base"),
        ("--lora adapter --lora-scaled adapter -1", "base"),
        ("--lora-scaled adapter:0.25,adapter:0.75", "perplexity"),
    ] {
        sandbox.assert_perplexity(&format!("toy {flags}"), &case[expected]);
        sandbox.ok(&format!("quantize toy.gguf merged.gguf F32 {flags}"));
        sandbox.assert_perplexity("merged.gguf", &case[expected]);
    }
    sandbox.refuses(2, "inspect toy --lora-scaled adapter", &["ADAPTER:SCALE"]);
}

#[test]
fn an_adapter_goes_straight_to_a_quantized_file() {
    let (sandbox, _) = with_adapter("lora");
    sandbox.ok("convert adapter --outtype f32 -o merged.gguf");
    sandbox.ok("quantize merged.gguf two-steps.gguf Q4_0");
    let output = sandbox.ok("quantize adapter one-step.gguf Q4_0 --validate -c 64 --chunks 1");
    assert_mentions(&output.err, &["merging the adapter adapter into toy"]);
    assert!(sandbox.tensors("one-step.gguf") == sandbox.tensors("two-steps.gguf"));

    // Calibration must start from the merged weights too.
    sandbox.ok("quantize adapter calibrated.gguf Q8_0 --calibrate --calibration-tokens 128");
    sandbox.ok("validate calibrated.gguf --base toy --lora adapter -c 64 --chunks 1 --max-kld 0.005");
    assert_eq!(
        sandbox
            .run("validate calibrated.gguf --base toy -c 64 --chunks 1 --max-kld 0.05")
            .status,
        3
    );
}

#[test]
fn an_adapter_runs_beside_quantized_and_repacked_weights() {
    let (sandbox, _) = with_adapter("lora");
    sandbox.ok("quantize toy q.gguf Q4_0");
    sandbox.ok("repack q.gguf r.gguf --layout 4x4");
    for base in ["q.gguf", "r.gguf"] {
        sandbox.ok(&format!(
            "quantize {base} merged.gguf F32 --lora adapter --allow-requantize"
        ));
        sandbox.ok(&format!(
            "validate merged.gguf --base {base} --lora adapter -c 64 --chunks 1 --max-kld 0.002"
        ));
        sandbox.ok(&format!("check {base} --lora adapter"));
    }
}

#[test]
fn tensors_are_merged_or_ignored_as_the_config_tells_peft() {
    for (name, case) in golden("fine_tunes/reconfigured.json").as_object().unwrap() {
        println!("{name}");
        let (sandbox, _) = with_adapter(case["adapter"].as_str().unwrap());
        sandbox.edit_json("adapter/adapter_config.json", |config| {
            let changes = case["changes"].as_object().unwrap();
            config.as_object_mut().unwrap().extend(changes.clone());
        });
        let notes = sandbox.ok("convert adapter --outtype f32 -o merged.gguf").err;
        sandbox.assert_perplexity("merged.gguf", &case["perplexity"]);
        if name == "one layer" {
            assert_mentions(&notes, &["left out", "layers.0.mlp.down_proj.lora_A"]);
        }
    }
}

#[test]
fn weights_beside_an_adapter_are_refused_until_a_flag_says_what_they_are() {
    let (sandbox, case) = with_adapter("lora");
    sandbox.copy_adapter("lora", "toy");
    for command in [
        "convert toy",
        "quantize toy out.gguf Q8_0 --validate",
        "convert adapter",
    ] {
        sandbox.refuses(1, command, &["toy", "--already-merged", "--base-model"]);
    }
    for (model, expected) in [
        ("toy --already-merged", "base"),
        ("toy --base-model ./toy/", "perplexity"),
        ("toy --base-model toy.gguf", "perplexity"),
        ("toy --lora toy", "perplexity"),
        ("adapter --already-merged", "perplexity"),
    ] {
        sandbox.assert_perplexity(model, &case[expected]);
    }
    sandbox.refuses(
        1,
        "convert toy --base-model toy --already-merged",
        &["--already-merged"],
    );
}

#[test]
fn an_adapter_that_is_the_source_is_not_merged_again() {
    let (sandbox, _) = with_adapter("lora");
    sandbox.refuses(1, "convert adapter --lora ./adapter/", &["adapter", "merged twice"]);
}

#[test]
fn an_adapter_by_itself_names_a_template_that_it_cannot_hold() {
    let (sandbox, _) = with_adapter("lora");
    let base_template = sandbox.key("toy.gguf", "tokenizer.chat_template").unwrap();
    for (template, is_named) in [(&*base_template, false), ("{{ messages[0].content }}", true)] {
        sandbox.write("adapter/chat_template.jinja", template);
        for base in ["toy", "toy.gguf"] {
            let output = sandbox.ok(&format!(
                "convert adapter --base-model {base} --adapter-only -o lora.gguf"
            ));
            assert_eq!(output.err.contains("chat template of its own"), is_named, "{base}");
        }
    }
}

#[test]
fn an_adapters_template_and_end_tokens_reach_a_gguf_base_as_they_do_a_checkpoint() {
    let template = "{% for message in messages %}{{ message.content }}<|endoftext|>{% endfor %}";
    let (sandbox, _) = with_adapter("lora");
    let tokenizer = String::from_utf8(sandbox.read("toy/tokenizer.json")).unwrap();
    let old_template = sandbox.key("toy.gguf", "tokenizer.chat_template").unwrap();
    let generation = r#"{"eos_token_id": [2, 9], "temperature": 0.5}"#;
    for (file, contents, key, expected) in [
        ("tokenizer.json", &*tokenizer, "tokenizer.chat_template", &*old_template),
        ("chat_template.jinja", template, "tokenizer.chat_template", template),
        ("generation_config.json", generation, "tokenizer.ggml.eot_token_id", "9"),
        (
            "tokenizer_config.json",
            r#"{"eos_token": "<|endoftext|>"}"#,
            "tokenizer.ggml.eos_token_id",
            "0",
        ),
    ] {
        sandbox.write(&format!("adapter/{file}"), contents);
        sandbox.ok("convert adapter -o of-checkpoint.gguf");
        sandbox.ok("convert toy.gguf --lora adapter -o of-gguf.gguf");
        assert_eq!(sandbox.key("of-gguf.gguf", key).unwrap(), expected);
        for key in ["tokenizer.chat_template", "general.sampling.temp"]
            .map(String::from)
            .into_iter()
            .chain(["bos", "eos", "eot", "eom"].map(|role| format!("tokenizer.ggml.{role}_token_id")))
        {
            let [found, wanted] = ["of-gguf.gguf", "of-checkpoint.gguf"].map(|model| sandbox.key(model, &key));
            assert_eq!(found, wanted, "{file}: {key}");
        }
        for written in [&format!("adapter/{file}"), "of-gguf.gguf", "of-checkpoint.gguf"] {
            sandbox.remove(written);
        }
    }
    sandbox.write("adapter/tokenizer_config.json", r#"{"eos_token": "<new>"}"#);
    sandbox.refuses(
        1,
        "convert toy.gguf --lora adapter",
        &["tokenizer_config.json", "<new>"],
    );
}

#[test]
fn an_adapter_among_its_bases_weights_is_merged() {
    let (sandbox, case) = with_adapter("lora");
    sandbox.copy_adapter("lora", "toy");

    // These are the tensor names in a PeftModel's own state dict.
    let adapter = sandbox.stored_in("toy/adapter_model.safetensors");
    sandbox.remove("toy/adapter_model.safetensors");
    sandbox.edit_stored(|tensors| {
        for (name, ..) in tensors.iter_mut() {
            *name = format!(
                "base_model.model.{}",
                name.replace("_proj.weight", "_proj.base_layer.weight")
            );
        }
        tensors.extend(
            adapter
                .into_iter()
                .map(|(name, a, b, c)| (name.replace(".weight", ".default.weight"), a, b, c)),
        );
    });
    sandbox.assert_perplexity("toy", &case["perplexity"]);
    sandbox.remove("toy/adapter_config.json");
    sandbox.refuses(1, "convert toy", &["not merged", "adapter_config.json"]);
}

#[test]
fn a_tokenizer_beside_the_adapter_brings_its_new_tokens() {
    let (sandbox, case) = with_adapter("grown");
    for model in ["adapter", "toy.gguf --lora adapter"] {
        assert_eq!(sandbox.ids(model), case["ids"]);
    }
    sandbox.ok("convert adapter -o merged.gguf");
    assert_eq!(
        sandbox.key("merged.gguf", "tokenizer.ggml.eos_token_id").unwrap(),
        "285"
    );
}

#[test]
fn the_base_can_be_named_and_a_wrong_one_is_refused() {
    let (sandbox, case) = with_adapter("lora");
    sandbox.edit_json("adapter/adapter_config.json", |config| {
        config["base_model_name_or_path"] = json!("/gone/base")
    });
    sandbox.refuses(1, "convert adapter", &["/gone/base", "--base-model"]);
    sandbox.assert_perplexity("adapter --base-model toy.gguf", &case["perplexity"]);
    sandbox.checkpoint("other", "llama", json!({}));
    sandbox.refuses(
        1,
        "convert adapter --base-model other",
        &["does not fit", "another model"],
    );
    sandbox.refuses(1, "convert toy --base-model other", &["not an adapter"]);
    sandbox.refuses(
        1,
        "convert toy --lora adapter -o adapter/adapter_model.safetensors",
        &["same file as the input"],
    );

    sandbox.ok("edit toy.gguf --set quantize.calibration.rescaled=bool:true");
    sandbox.refuses(
        1,
        "run -m toy.gguf --lora adapter -p hi",
        &["rescaled", "--keep-channels"],
    );
}

#[test]
fn what_cannot_be_merged_is_refused_by_name() {
    for (name, key, value, cause) in [
        ("lora", "peft_type", json!("IA3"), "IA3"),
        ("lora", "init_lora_weights", json!("pissa"), "pissa"),
        ("lora", "init_lora_weights", json!("pissa_niter_4"), "changed the base"),
        ("lora", "init_lora_weights", json!("astra"), "changed the base"),
        ("lora", "init_lora_weights", json!("lora_ga"), "changed the base"),
        ("lora", "init_lora_weights", json!("loftq"), "quantized the base"),
        ("lora", "init_lora_weights", json!("novel"), "does not know"),
        ("lora", "target_modules", json!("(q_proj"), "target_modules"),
        ("lora", "use_qalora", json!(true), "use_qalora"),
        ("lora", "layer_replication", json!([[0, 2]]), "layer_replication"),
        ("lora", "r", json!(4), "its rank is 2"),
        ("lora", "use_dora", json!(true), "lora_magnitude_vector"),
        ("experts", "peft_version", json!("0.18.1"), "0.19.1"),
    ] {
        let (sandbox, _) = with_adapter(name);
        sandbox.edit_json("adapter/adapter_config.json", |config| config[key] = value);
        sandbox.refuses(1, "convert adapter", &["adapter", cause]);
    }
}
