//! Tests `perplexity` and `validate`: their figures, their quality thresholds, and their Markdown and SVG reports.

use serde_json::json;

use crate::support::*;

#[test]
fn perplexity_is_llama_perplexitys() {
    for (family, expected) in golden("perplexity.json").as_object().unwrap() {
        let sandbox = Sandbox::with(family, json!({}));
        sandbox.write(
            "téxt.txt",
            format!(
                "\u{feff}{}",
                include_str!("../../src/evaluate/built_in.txt").replace('\n', "\r\n")
            ),
        );
        let found = sandbox
            .ok("perplexity -m toy.gguf -f téxt.txt -c 128 --chunks 6 --json")
            .json();
        assert_eq!((&found["tokens"], &found["chunks"]), (&json!(6 * 63), &json!(6)));
        for figure in ["perplexity", "standard_error"] {
            assert!(
                (found[figure].as_f64().unwrap() / expected[figure].as_f64().unwrap() - 1.0).abs() < 0.002,
                "{family}: {found}"
            );
        }
    }
}

#[test]
fn a_model_against_itself_scores_exactly_zero() {
    let sandbox = Sandbox::llama();
    sandbox.ok("quantize toy.gguf q.gguf Q4_0");
    for pair in ["q.gguf --base q.gguf", "toy.gguf --base toy"] {
        let model = &sandbox
            .ok(&format!("validate {pair} --chunks 2 --max-kld 0 --json"))
            .json()["models"][0];
        let figures =
            ["kld_mean", "kld_p99", "perplexity_ratio", "top1_agreement"].map(|name| model[name].as_f64().unwrap());
        assert_eq!(figures, [0.0, 0.0, 1.0, 1.0]);
    }
}

#[test]
fn every_type_runs_and_more_bits_come_closer() {
    let sandbox = Sandbox::with("llama", wide());
    let types = ["F32", "Q8_0", "Q6_K", "Q5_K_S", "Q4_K_S", "TQ2_0"];
    for ty in types {
        sandbox.ok(&format!("quantize --force --pure toy.gguf ./{ty} {ty}"));
    }
    let report = sandbox
        .ok(&format!(
            "validate {} --base toy -c 128 --chunks 2 --json",
            types.join(" ")
        ))
        .json();
    let divergences: Vec<_> = report["models"]
        .as_array()
        .unwrap()
        .iter()
        .map(|model| model["kld_mean"].as_f64().unwrap())
        .collect();
    assert!(
        divergences.is_sorted() && divergences[0].abs() < 1e-5 && divergences[4] < 0.3,
        "{divergences:?}"
    );
}

#[test]
fn a_failed_gate_gives_status_3_and_keeps_the_file() {
    let sandbox = Sandbox::llama();
    let output = sandbox.run("quantize --validate --chunks 1 --max-kld 1e-6 toy q.gguf Q4_0");
    assert_eq!(output.status, 3);
    assert_mentions(&output.out, &["Wrote q.gguf", "Mean KLD", "FAILED", "--max-kld"]);
    let output = sandbox.run("validate q.gguf toy.gguf --base toy --chunks 1 --max-kld 1e-6 --json");
    assert_eq!(
        (
            output.status,
            &output.json()["models"][0]["passed"],
            &output.json()["models"][1]["passed"]
        ),
        (3, &json!(false), &json!(true))
    );
    assert_eq!(
        sandbox
            .run("validate q.gguf --base toy --chunks 1 --max-ppl-ratio 0.5")
            .status,
        3
    );
    sandbox.ok("validate q.gguf --base toy --chunks 1 --max-kld 9 --max-ppl-ratio 9");
}

#[test]
fn unusable_texts_and_pairs_are_explained() {
    let sandbox = Sandbox::llama();
    sandbox.refuses(
        1,
        "perplexity -m toy.gguf -p 0123456789",
        &["has 10 tokens", "at least 1024"],
    );
    sandbox.refuses(1, "quantize --validate -p 0123456789 toy.gguf Q4_0", &["has 10 tokens"]);
    sandbox.write("latin1.txt", b"caf\xe9");
    sandbox.refuses(1, "perplexity -m toy.gguf -f latin1.txt", &["latin1.txt", "UTF-8"]);
    sandbox.write("empty.txt", "");
    sandbox.refuses(
        1,
        "perplexity -m toy.gguf -f empty.txt",
        &["empty.txt: the text has", "needs at least 1024"],
    );
    sandbox.checkpoint("other", "ernie4_5", json!({}));
    sandbox.refuses(
        1,
        "validate other --base toy.gguf",
        &["other", "vocabulary differs", "token 0"],
    );
}

/// A file name that is markup in both Markdown and SVG, as far as the system lets a name be.
const AWKWARD: &str = if cfg!(windows) {
    "_a&amp;`d`[e](f)~g~_.gguf"
} else {
    "_a|<b>&amp;*c*`d`[e](f)\\~g~_.gguf"
};

/// Creates a sandbox with two quantized toys to compare, one of them named [`AWKWARD`] and in a subfolder.
fn compared() -> Sandbox {
    let sandbox = Sandbox::llama();
    std::fs::create_dir(sandbox.path("private")).unwrap();
    sandbox.ok(&format!("quantize toy.gguf private/{AWKWARD} Q4_0"));
    sandbox.ok("quantize toy.gguf toy-Q8_0.gguf Q8_0");
    sandbox
}

#[test]
fn markdown_is_one_table_whose_names_stay_text() {
    use pulldown_cmark::{Event, Options, Parser, Tag};
    let sandbox = compared();
    let command = format!("validate private/{AWKWARD} toy-Q8_0.gguf --base toy --chunks 1");
    let markdown = sandbox.ok(&format!("{command} --markdown")).out;
    let mut cells = Vec::new();
    for event in Parser::new_ext(&markdown, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH) {
        match event {
            Event::Start(Tag::TableCell | Tag::Paragraph) => cells.push(String::new()),
            Event::Text(text) => cells.last_mut().unwrap().push_str(&text),
            Event::Start(Tag::Table(_) | Tag::TableHead | Tag::TableRow) | Event::End(_) => {}
            markup => panic!("{markup:?} in {markdown}"),
        }
    }
    assert_eq!([&cells[11], &cells[22], &cells[33]], ["toy", AWKWARD, "toy-Q8_0.gguf"]);
    let with_itself = format!("validate private/{AWKWARD} --base private/{AWKWARD} --chunks 1 --markdown");
    assert!(!sandbox.ok(&with_itself).out.contains("private"));
    let kld = sandbox.ok(&format!("{command} --json")).json()["models"][0]["kld_mean"]
        .as_f64()
        .unwrap();
    assert!(
        cells[27].starts_with(&format!("{kld:.4} ± ")) && cells[44].starts_with("Scored 255 tokens"),
        "{markdown}"
    );
}

#[test]
fn the_plot_is_logarithmic_and_its_labels_stay_text_and_apart() {
    let sandbox = compared();
    sandbox.ok("quantize toy.gguf toy-Q5_0.gguf Q5_0");
    sandbox.write("twin.gguf", sandbox.read("toy-Q8_0.gguf"));
    let models = format!("private/{AWKWARD} toy-Q5_0.gguf toy-Q8_0.gguf twin.gguf toy.gguf");
    let report = sandbox
        .ok(&format!("validate {models} --base toy --chunks 1 --json --plot p.svg"))
        .json();
    let svg = String::from_utf8(sandbox.read("p.svg")).unwrap();
    let svg = roxmltree::Document::parse(&svg).unwrap();
    let number = |node: roxmltree::Node, name: &str| node.attribute(name).unwrap().parse::<f64>().unwrap();

    let heights: Vec<_> = svg
        .descendants()
        .filter(|node| node.has_tag_name("circle"))
        .map(|c| number(c, "cy"))
        .collect();
    let logarithms = [0, 1, 2].map(|model| report["models"][model]["kld_mean"].as_f64().unwrap().ln());
    let middle = (logarithms[1] - logarithms[0]) / (logarithms[2] - logarithms[0]);
    assert!((heights[0] + middle * (heights[2] - heights[0]) - heights[1]).abs() < 2.0 && heights[0] < heights[2]);

    let labels = [AWKWARD, "toy-Q8_0.gguf", "twin.gguf", "toy.gguf (≈ 0)"].map(|name| {
        let label = svg
            .descendants()
            .find(|node| node.has_tag_name("text") && node.text().unwrap().trim() == name);
        ["x", "y"].map(|axis| number(label.expect(name), axis))
    });
    assert_ne!(labels[1], labels[2]);

    sandbox.refuses(2, "validate --plot twin.gguf toy.gguf --base toy", &[".svg"]);
    sandbox.refuses(1, "validate toy.gguf --base toy --plot absent/p.svg", &["absent"]);
    sandbox.refuses(1, "validate toy.gguf --base toy -f p.svg --plot p.svg", &["same file"]);
}

#[test]
fn a_base_and_a_model_in_each_others_place_get_a_note() {
    let sandbox = compared();
    assert_mentions(
        &sandbox.ok("validate toy.gguf --base toy-Q8_0.gguf --chunks 1").err,
        &["note: the base has fewer bits"],
    );
    assert_eq!(sandbox.ok("validate toy-Q8_0.gguf --base toy.gguf --chunks 1").err, "");
}
