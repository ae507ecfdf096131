//! Tests that a checkpoint's chat templates, special tokens and sampling defaults survive conversion, and that
//! templates get the variables that transformers gives them.

use std::fs::File;

use serde_json::{Value as Json, json};

use crate::support::*;

/// Sets the toy's chat template, converts it again, and returns the conversion's standard error.
fn set_template(sandbox: &Sandbox, template: Json) -> String {
    sandbox.edit_json("toy/tokenizer_config.json", |settings| {
        settings["chat_template"] = template
    });
    sandbox.ok("convert toy -o toy.gguf -y").err
}

/// Generates one token, with `variables` passed to the chat template.
fn run_with(sandbox: &Sandbox, variables: Json) -> Output {
    Output::of(
        sandbox
            .command("run -m toy.gguf -p hi -n 1 --chat-template-kwargs")
            .arg(variables.to_string()),
    )
}

#[test]
fn templates_see_what_transformers_gives_them() {
    let sandbox = Sandbox::llama();
    for (source, expected) in golden("fine_tunes/templates.json").as_object().unwrap() {
        let compare = "{{ raise_exception(found) if found != expected else 'hi' }}";
        set_template(
            &sandbox,
            json!(format!("{{% set found %}}{source}{{% endset %}}{compare}")),
        );
        let output = run_with(&sandbox, json!({"expected": expected}));
        assert_eq!(output.status, 0, "{expected}: {}", output.err);
    }
}

#[test]
fn named_templates_are_kept_and_tools_choose_theirs() {
    let sandbox = Sandbox::llama();
    let named = |name| json!({"name": name, "template": format!("{{{{ raise_exception('in {name}') }}}}")});
    set_template(&sandbox, json!([named("default"), named("tool_use"), named("rag")]));
    let names = sandbox.ok("inspect toy.gguf --key tokenizer.chat_templates").json();
    assert_eq!(names, json!(["tool_use", "rag"]));
    assert_mentions(
        &sandbox.key("toy.gguf", "tokenizer.chat_template.rag").unwrap(),
        &["in rag"],
    );
    assert_mentions(&run_with(&sandbox, json!({})).err, &["in default"]);
    assert_mentions(
        &run_with(&sandbox, json!({"tools": [{"name": "weigh"}]})).err,
        &["in tool_use"],
    );
}

#[test]
fn the_models_sampling_settings_are_the_defaults() {
    let sandbox = Sandbox::llama();
    let settings = json!({"temperature": 0.6, "top_k": 3, "top_p": 0.9, "min_p": 0.25, "repetition_penalty": 1.5});
    sandbox.write("toy/generation_config.json", settings.to_string());
    sandbox.ok("convert toy -o tuned.gguf");
    let keys = ["temp", "top_k", "top_p", "min_p", "penalty_repeat"];
    let values = keys.map(|key| sandbox.key("tuned.gguf", &format!("general.sampling.{key}")).unwrap());
    assert_eq!(values, ["0.6", "3", "0.9", "0.25", "1.5"]);

    let text = |flags: &str| sandbox.ok(&format!("run -p hi -n 40 -s 1 -m {flags}")).out;
    assert_eq!(
        text("tuned.gguf"),
        text("toy.gguf --temp 0.6 --top-k 3 --top-p 0.9 --min-p 0.25 --repeat-penalty 1.5")
    );
    assert_eq!(
        text("toy.gguf"),
        text("tuned.gguf --temp 0.8 --top-k 40 --top-p 0.95 --min-p 0.05 --repeat-penalty 1")
    );
    assert_ne!(text("toy.gguf"), text("tuned.gguf"));
}

/// This imitates the DeepSeek-R1 distillations, whose two files disagree.
#[test]
fn bos_is_added_as_in_the_transformers_that_saved_the_model() {
    for (version, adds) in [("4.44.0", "true"), ("5.1.0", "false")] {
        let sandbox = Sandbox::with("llama", json!({"transformers_version": version}));
        let processor =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        sandbox.edit_json("toy/tokenizer.json", |json| json["post_processor"] = processor);
        sandbox.edit_json("toy/tokenizer_config.json", |settings| {
            settings["tokenizer_class"] = json!("LlamaTokenizerFast");
            settings["add_bos_token"] = json!(true);
        });
        sandbox.ok("convert toy -o out.gguf");
        assert_eq!(sandbox.key("out.gguf", "tokenizer.ggml.add_bos_token").unwrap(), adds);
    }
}

#[test]
fn llama_3s_turns_end_at_eot_id() {
    let sandbox = Sandbox::llama();
    let texts = ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"];
    sandbox.edit_json("toy/tokenizer.json", |json| {
        let tokens = texts
            .iter()
            .zip(284..)
            .map(|(text, id)| json!({"id": id, "content": text, "special": true}));
        json["added_tokens"].as_array_mut().unwrap().extend(tokens);
    });
    sandbox.write("toy/generation_config.json", r#"{"eos_token_id": [284, 285, 286]}"#);
    sandbox.edit_json("toy/config.json", |config| {
        config["eos_token_id"] = json!([284, 285, 286])
    });
    for (eos, expected) in [(texts[0], [Some("284"), Some("286")]), (texts[2], [Some("286"), None])] {
        sandbox.edit_json("toy/tokenizer_config.json", |settings| {
            settings["eos_token"] = json!(eos)
        });
        set_template(
            &sandbox,
            json!("{% for message in messages %}{{ message.content }}<|eot_id|>{% endfor %}"),
        );
        let ids = ["eos", "eot"].map(|role| sandbox.key("toy.gguf", &format!("tokenizer.ggml.{role}_token_id")));
        assert_eq!(ids, expected.map(|id| id.map(String::from)));
    }
}

#[test]
fn a_thought_goes_into_the_history_apart_from_the_answer() {
    let sandbox = Sandbox::llama();
    let report = "{{ raise_exception('answer: %s, thought: %s' | format(messages[1].content | length, \
        messages[1].reasoning_content | length > 0)) if messages | length > 2 }}";
    set_template(&sandbox, json!(format!("{report}hi<think>\n")));
    sandbox.write("turns.txt", "one\ntwo\n");
    let turns = File::open(sandbox.path("turns.txt")).unwrap();
    let output = Output::of(sandbox.command("chat -m toy.gguf -n 8 --temp 0").stdin(turns));
    assert_mentions(&output.err, &["answer: 0, thought: True"]);
}

/// This imitates Mistral v0.3, which puts a space before only the first piece of a text.
#[test]
fn a_difference_only_beside_special_tokens_is_said_to_be_harmless() {
    let sandbox = Sandbox::with("gemma4", json!({}));
    sandbox.checkpoint("mistral", "mistral", json!({}));
    sandbox.edit_json("toy/tokenizer.json", |json| {
        json["normalizer"].take();
        json["pre_tokenizer"] =
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    });
    sandbox.write("mistral/tokenizer.json", sandbox.read("toy/tokenizer.json"));
    assert_mentions(
        &sandbox.ok("convert mistral").err,
        &["beside a special token", "Plain text gets the same ids", "no action"],
    );
}

#[test]
fn arclight_is_not_given_what_it_aborts_on() {
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256});
    let sandbox = Sandbox::with("qwen3", json!({"rope_theta": 1e6, "rope_scaling": yarn}));
    sandbox.refuses(
        1,
        "quantize --runtime arclight toy.gguf out.gguf Q4_0",
        &["ArcLight", "YaRN"],
    );
    let output = Sandbox::llama().ok("quantize --runtime arclight toy.gguf out.gguf Q4_0");
    assert_mentions(&output.err, &["aborts on the llama architecture"]);
}

#[test]
fn a_template_is_taken_out_of_json_under_any_name() {
    let sandbox = Sandbox::llama();
    let template = "{{ messages[0].content }}";
    let named = json!([{"name": "rag", "template": "other"}, {"name": "default", "template": template}]);
    let settings = json!({"chat_template": template}).to_string();
    let writes_json = r#"{"prompt": {{ messages | tojson }}}"#;
    for (name, contents, expected) in [
        ("tc.JSON", settings.clone(), template),
        ("tc.json.bak", json!({"chat_template": named}).to_string(), template),
        (
            "tc",
            settings.replacen('{', "\u{feff}{\"length\": Infinity, ", 1),
            template,
        ),
        ("string.jinja", json!(template).to_string(), template),
        ("list.txt", named.to_string(), template),
        ("writes-json.jinja", writes_json.into(), writes_json),
    ] {
        sandbox.write(name, contents);
        sandbox.ok(&format!("edit toy.gguf {name}.gguf --chat-template-file {name}"));
        let stored = sandbox.key(&format!("{name}.gguf"), "tokenizer.chat_template");
        assert_eq!(stored.as_deref(), Some(expected), "{name}");
    }
    for (name, contents, cause) in [
        ("config.txt", r#"{"model_type": "llama"}"#, "no chat_template"),
        ("cut.txt", &settings[..settings.len() - 1], "invalid JSON"),
        ("jinja.Json", template, "invalid JSON"),
    ] {
        sandbox.write(name, contents);
        sandbox.refuses(
            1,
            &format!("edit toy.gguf out.gguf --chat-template-file {name}"),
            &[name, cause],
        );
    }
}
