//! Tests what is particular to single model families, in their checkpoints, their settings and their GGUF files.

use half::bf16;
use safetensors::Dtype;
use serde_json::json;

use crate::support::*;
use crate::toy;

#[test]
fn each_family_passes_check_chats_and_has_all_its_matrices_in_an_imatrix() {
    for family in "qwen35 qwen35moe gemma4-moe gpt-oss gemma3 mistral3 phi3 lfm2 granite smollm3".split(' ') {
        let sandbox = Sandbox::with(family, json!({}));
        sandbox.ok("imatrix -m toy.gguf -c 128 --chunks 2 -o toy.imatrix.gguf");
        let plan = sandbox
            .ok("quantize --dry-run --imatrix toy.imatrix.gguf toy.gguf Q4_0")
            .out;
        let rounded = plan
            .lines()
            .filter(|line| line.starts_with("blk.") && !line.contains("never quantized"));
        assert_eq!(
            rounded
                .filter(|line| !line.contains("with imatrix"))
                .collect::<Vec<_>>(),
            [""; 0]
        );
        sandbox.ok("quantize toy out.gguf Q8_0");
        assert_eq!(sandbox.ok("check out.gguf").err, "", "{family}");
        assert!(
            sandbox.ok("chat -m out.gguf -p hi -n 8 --temp 0").out.len() > 1,
            "{family}"
        );
    }
}

#[test]
fn a_multimodal_checkpoint_gives_its_text_model_and_says_what_is_left_out() {
    for (family, class, prefix) in [
        ("gemma4", "Gemma4ForConditionalGeneration", "model.language_model."),
        ("qwen35", "Qwen3_5ForConditionalGeneration", "model.language_model."),
        ("gemma3", "Gemma3ForConditionalGeneration", "language_model.model."),
        ("mistral3", "Mistral3ForConditionalGeneration", "language_model.model."),
        ("mistral", "Mistral3ForConditionalGeneration", "language_model.model."),
        ("lfm2", "Lfm2VlForConditionalGeneration", "model.language_model."),
    ] {
        let sandbox = Sandbox::with(family, json!({}));
        sandbox.edit_json("toy/config.json", |config| {
            config["architectures"].take();
            *config = json!({"architectures": [class], "text_config": config});
        });
        sandbox.edit_stored(|tensors| {
            for (name, ..) in tensors.iter_mut() {
                *name = name.replacen("model.", prefix, 1);
            }
            tensors.push((
                "model.vision_tower.patch.weight".into(),
                Dtype::I64,
                vec![256],
                vec![0; 2048],
            ));
            tensors.push((
                "mtp.layers.0.mlp.up_proj.weight".into(),
                Dtype::F32,
                vec![256],
                vec![0; 1024],
            ));
        });
        sandbox.converts_as_before();
        let summary = sandbox.ok("quantize --dry-run toy Q8_0").out;
        assert_mentions(
            &summary,
            &["left out: multi-token prediction (1.00 KiB), vision (2.00 KiB)"],
        );
    }
}

#[test]
fn settings_that_gguf_cannot_express_are_refused_by_name() {
    let [linear, full, sliding] = ["linear_attention", "full_attention", "sliding_attention"];
    for (family, setting, value) in [
        ("qwen35", "layer_types", json!([linear, full, full, linear])),
        ("qwen35", "linear_value_head_dim", json!(32)),
        ("gemma3", "layer_types", json!([full, sliding, sliding])),
        ("gemma3", "query_pre_attn_scalar", json!(256)),
        ("gemma3", "attn_logit_softcapping", json!(50)),
        ("gemma4-moe", "attention_k_eq_v", json!(false)),
        ("gpt-oss", "layer_types", json!([full, sliding])),
        ("gpt-oss", "swiglu_limit", json!(10)),
        ("phi3", "head_dim", json!(32)),
        ("lfm2", "conv_bias", json!(true)),
        ("granite", "residual_multiplier", json!(0)),
        ("smollm3", "no_rope_layers", json!([1, 0, 1, 0])),
    ] {
        let sandbox = Sandbox::new();
        sandbox.checkpoint("toy", family, json!({}));
        sandbox.edit_json("toy/config.json", |config| config[setting] = value);
        sandbox.refuses(1, "convert toy -o toy.gguf", &["config.json", setting]);
    }
}

#[test]
fn granite_4_converts_if_it_is_dense_and_all_attention() {
    let sandbox = Sandbox::with("granite", json!({"mlp_bias": false}));
    sandbox.edit_json("toy/config.json", |config| {
        let newer = json!({
            "architectures": ["GraniteMoeHybridForCausalLM"], "model_type": "granitemoehybrid", "num_local_experts": 0,
            "layer_types": ["attention", "attention"], "position_embedding_type": "rope",
            "shared_intermediate_size": config["intermediate_size"].take(),
        });
        config
            .as_object_mut()
            .unwrap()
            .extend(newer.as_object().unwrap().clone());
    });
    sandbox.edit_stored(|tensors| {
        let ups: Vec<_> = tensors.extract_if(.., |tensor| tensor.0.contains("up_proj")).collect();
        for (name, _, shape, bytes) in tensors {
            if let Some(up) = ups.iter().find(|up| up.0 == name.replace("gate_proj", "up_proj")) {
                shape[0] *= 2;
                bytes.extend(&up.3);
            }
            *name = name.replace("mlp.gate_proj", "shared_mlp.input_linear");
            *name = name.replace("mlp.down_proj", "shared_mlp.output_linear");
        }
    });
    assert_eq!(sandbox.perplexity("toy", 128), sandbox.perplexity("toy.gguf", 128));
    sandbox.edit_json("toy/config.json", |config| config["layer_types"][1] = json!("mamba"));
    sandbox.refuses(1, "convert toy -o other.gguf", &["config.json", "mamba"]);
}

#[test]
fn the_released_yarn_of_gpt_oss_gets_a_note() {
    let sandbox = Sandbox::with("gpt-oss", json!({}));
    sandbox.edit_json("toy/config.json", |config| {
        config["rope_scaling"]["truncate"] = json!(false)
    });
    assert_mentions(&sandbox.converts_as_before(), &["truncate"]);
}

#[test]
fn a_family_gets_its_own_name_for_a_pre_tokenizer_that_has_several() {
    let split =
        |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let llama3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    for (family, name) in [
        ("llama", "llama-bpe"),
        ("phi3", "dbrx"),
        ("smollm3", "smaug-bpe"),
        ("lfm2", "lfm2"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.checkpoint("toy", family, json!({}));
        sandbox.edit_json("toy/tokenizer.json", |tokenizer| {
            let mut bytes = tokenizer["pre_tokenizer"].take();
            bytes["use_regex"] = json!(false);
            tokenizer["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [split(llama3), bytes]});
        });
        sandbox.ok("convert toy -o toy.gguf");
        assert_mentions(&sandbox.key("toy.gguf", "tokenizer.ggml.pre").unwrap(), &[name]);
    }
}

/// Makes seeded MXFP4 weights in the shape of a stacked expert tensor. Returns them as the `_blocks` and `_scales`
/// tensors of gpt-oss's release, and as the BF16 tensor that those decode to.
fn mxfp4_experts((name, _, shape, _): &Stored) -> ([Stored; 2], Stored) {
    let [experts, inputs, outputs] = shape[..] else {
        panic!("{name}")
    };
    let mut random = toy::checkpoint::Random::seeded_by(name);
    let codes: Vec<_> = (0..experts * outputs * inputs / 2)
        .map(|_| random.next() as u8)
        .collect();
    let scales: Vec<_> = (0..codes.len() / 16).map(|_| 120 + random.next() as u8 % 4).collect();
    // A byte holds two E2M1 codes, and 32 codes share an E8M0 scale, which is an exponent with a bias of 127.
    let value = |at: usize| {
        // The floats are `[experts, inputs, outputs]`, but the codes are `[experts, outputs, inputs]`.
        let at = (at / outputs / inputs * outputs + at % outputs) * inputs + at / outputs % inputs;
        let code = usize::from(codes[at / 2] >> (at % 2 * 4) & 15);
        let magnitude =
            [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8] * 2f32.powi(i32::from(scales[at / 32]) - 127);
        bf16::from_f32(if code > 8 { -magnitude } else { magnitude }).to_le_bytes()
    };
    let floats = (0..2 * codes.len()).flat_map(value).collect();
    let released = [
        (
            format!("{name}_blocks"),
            Dtype::U8,
            vec![experts, outputs, inputs / 32, 16],
            codes,
        ),
        (
            format!("{name}_scales"),
            Dtype::U8,
            vec![experts, outputs, inputs / 32],
            scales,
        ),
    ];
    (released, (name.clone(), Dtype::BF16, shape.clone(), floats))
}

#[test]
fn mxfp4_experts_are_carried_over_without_loss() {
    let sandbox = Sandbox::new();
    sandbox.checkpoint("toy", "gpt-oss", json!({"intermediate_size": 96}));
    let (experts, others): (Vec<_>, Vec<_>) = sandbox.stored().into_iter().partition(|tensor| tensor.2.len() == 3);
    let (released, decoded): (Vec<_>, Vec<_>) = experts.iter().map(mxfp4_experts).unzip();
    sandbox.store("toy/model.safetensors", &[others.clone(), decoded].concat());
    sandbox.ok("convert toy -o floats.gguf --outtype f32");
    sandbox.store("toy/model.safetensors", &[others, released.concat()].concat());
    sandbox.edit_json("toy/config.json", |config| {
        config["quantization_config"] = json!({"quant_method": "mxfp4"})
    });

    sandbox.ok("convert toy -o kept.gguf");
    sandbox.ok("quantize --allow-requantize kept.gguf decoded.gguf F32");
    assert!(sandbox.tensors("decoded.gguf") == sandbox.tensors("floats.gguf"));
    let experts_of = |file| {
        sandbox
            .tensors(file)
            .into_iter()
            .filter(|(name, _)| name.contains("_exps"))
            .collect::<Vec<_>>()
    };
    for flags in [
        "MXFP4_MOE",
        "MXFP4_MOE --calibrate --calibration-tokens 256",
        "--target-bpw 9",
    ] {
        sandbox.ok(&format!("quantize -y toy out.gguf {flags}"));
        assert_eq!(sandbox.type_of("out.gguf", "blk.1.ffn_up_exps.weight"), "MXFP4");
        assert!(experts_of("out.gguf") == experts_of("kept.gguf"), "{flags}");
    }
    assert_eq!(sandbox.perplexity("toy", 128), sandbox.perplexity("kept.gguf", 128));
    sandbox.refuses(1, "quantize toy other.gguf Q4_0", &["MXFP4_MOE", "--allow-requantize"]);

    sandbox.edit_stored(|tensors| tensors.retain(|tensor| !tensor.0.ends_with("down_proj_scales")));
    sandbox.refuses(
        1,
        "convert toy -o other.gguf",
        &["down_proj_blocks", "scales are missing"],
    );
}

#[test]
fn an_adapter_on_a_delta_net_gives_the_model_that_its_product_does() {
    let sandbox = Sandbox::new();
    sandbox.checkpoint("toy", "qwen35", json!({"torch_dtype": "float32"}));
    sandbox.copy_adapter("lora", "adapter");
    sandbox.edit_json("adapter/adapter_config.json", |config| {
        config["lora_alpha"] = config["r"].clone();
        config["target_modules"] = json!(".*linear_attn.*");
    });
    let mut merged = sandbox.stored();
    let mut factors = Vec::new();
    for (name, _, shape, bytes) in merged
        .iter_mut()
        .filter(|tensor| tensor.0.contains("linear_attn") && tensor.2.len() == 2)
    {
        let [rows, columns] = shape[..] else { unreachable!() };
        let mut random = toy::checkpoint::Random::seeded_by(name);
        let [a, b] = [columns, rows].map(|len| (0..2 * len).map(|_| 0.2 * random.bell()).collect::<Vec<_>>());
        let product = |at: usize| {
            (0..2)
                .map(|rank| b[at / columns * 2 + rank] * a[rank * columns + at % columns])
                .sum::<f32>()
        };
        *bytes = floats(bytes)
            .iter()
            .enumerate()
            .flat_map(|(at, weight)| (weight + product(at)).to_le_bytes())
            .collect();
        for (factor, shape, values) in [("lora_A", [2, columns], &a), ("lora_B", [rows, 2], &b)] {
            let name = format!(
                "base_model.model.{}",
                name.replace("weight", &format!("{factor}.weight"))
            );
            factors.push((name, Dtype::F32, shape.into(), bytemuck::cast_slice(values).into()));
        }
    }
    sandbox.store("adapter/adapter_model.safetensors", &factors);
    sandbox.ok("convert adapter -o adapted.gguf --outtype f32");
    let beside_weights = sandbox.perplexity("adapter", 128);
    sandbox.store("toy/model.safetensors", &merged);
    for found in [sandbox.perplexity("adapted.gguf", 128), beside_weights] {
        assert!((found / sandbox.perplexity("toy", 128) - 1.0).abs() < 1e-3);
    }
}

#[test]
fn phi3_takes_its_long_factors_only_beyond_the_original_context() {
    let sandbox = Sandbox::with("phi3", json!({}));
    for (context, used, unused) in [
        (256, "short_factor", "long_factor"),
        (258, "long_factor", "short_factor"),
    ] {
        sandbox.checkpoint("alike", "phi3", json!({}));
        sandbox.edit_json("alike/config.json", |config| {
            config["rope_scaling"][unused] = config["rope_scaling"][used].clone()
        });
        assert_eq!(
            sandbox.perplexity("toy.gguf", context),
            sandbox.perplexity("alike", context)
        );
    }
}

#[test]
fn only_a_model_with_the_tokens_of_phi3_is_named_after_it() {
    let sandbox = Sandbox::new();
    sandbox.checkpoint("my-Phi-3", "phi3", json!({}));
    assert_mentions(&sandbox.ok("convert my-Phi-3 -o toy.gguf").err, &["Phi-3's tokens"]);
    assert_mentions(&sandbox.key("toy.gguf", "general.name").unwrap(), &["my-Phi 3"]);
}

#[test]
fn recurrent_layers_take_memory_that_does_not_grow_with_the_context() {
    let sizes = json!({"head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64});
    // Each has three recurrent layers, and one with two heads of keys and values in F16.
    let [delta_net, convolution] = [6 * 64 * 64 + 3 * 10 * 64, 2 * 64];
    for (family, numbers) in [("qwen35", delta_net), ("lfm2", convolution)] {
        let sandbox = Sandbox::with(family, sizes.clone());
        for context in [512, 1024] {
            let report = sandbox.ok(&format!("inspect toy.gguf --json -c {context}")).json();
            assert_eq!(
                report["summary"]["memory"]["kv_cache_bytes"],
                3 * 4 * numbers + context * 2 * 2 * 64 * 2
            );
        }
    }
}

#[test]
fn pruning_may_not_move_a_layer_to_a_place_of_another_kind() {
    for family in ["qwen35", "gpt-oss", "gemma3", "smollm3"] {
        let sandbox = Sandbox::with(family, json!({}));
        sandbox.refuses(1, "quantize --prune-layers 0 toy.gguf out.gguf Q8_0", &["another kind"]);
    }
    let sandbox = Sandbox::with("lfm2", json!({}));
    sandbox.ok("quantize --prune-layers 0 toy.gguf out.gguf Q8_0");
    sandbox.ok("check out.gguf");
}
