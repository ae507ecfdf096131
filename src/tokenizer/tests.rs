use serde_json::Value as Json;

use super::*;
use crate::gguf::Gguf;

fn with_scheme(scheme: &str) -> Metadata {
    let golden = |file: &str| Gguf::open(format!("testdata/golden/{file}.gguf")).unwrap().metadata;
    if matches!(scheme, "llama" | "gemma4") {
        return golden(&format!("vocabulary-{scheme}"));
    }
    let mut metadata = golden("vocabulary-gpt2");
    metadata.set("tokenizer.ggml.pre", scheme);
    metadata
}

fn mixed_text() -> String {
    serde_json::from_value(
        crate::text::read_json::<Json>("testdata/golden/tokens.json".as_ref()).unwrap()["text"].take(),
    )
    .unwrap()
}

#[test]
fn every_scheme_and_splitter_gives_llama_cpps_ids() {
    let golden: serde_json::Map<String, Json> = crate::text::read_json("testdata/golden/tokens.json".as_ref()).unwrap();
    for (scheme, expected) in golden.iter().filter(|(name, _)| *name != "text") {
        let found = Tokenizer::new(&with_scheme(scheme)).unwrap().encode(&mixed_text(), Controls::AsTokens);
        let expected: Vec<Token> = serde_json::from_value(expected.clone()).unwrap();
        assert_eq!(
            (0..found.len().max(expected.len())).find(|&at| found.get(at) != expected.get(at)),
            None,
            "{scheme}"
        );
    }
}

#[test]
fn pieces_join_up_to_the_text_again() {
    for (scheme, prefix) in [("qwen2", ""), ("gemma4", ""), ("llama", " ")] {
        let (tokenizer, text) =
            (Tokenizer::new(&with_scheme(scheme)).unwrap(), mixed_text().replace('▁', "").replace("<think>", ""));
        let pieces = tokenizer.encode(&text, Controls::AsText).into_iter().flat_map(|id| tokenizer.piece(id));
        assert_eq!(String::from_utf8(pieces.collect()).unwrap(), format!("{prefix}{text}"));
    }
}

#[test]
fn a_very_long_run_of_spaces_is_no_trouble() {
    let splitter = Splitter::new(splitter::Rule::named("llama-bpe").unwrap());
    assert_eq!(
        Vec::from_iter(splitter.split(&(" ".repeat(2_000_000) + "x")).iter().map(|piece| piece.len())),
        [1_999_999, 2]
    );
}

#[test]
fn an_unknown_splitter_is_refused_by_name() {
    assert!(Tokenizer::new(&with_scheme("novel")).err().unwrap().contains("\"novel\""));
}

#[test]
fn templates_render_as_in_python_and_within_limits() {
    let tokenizer = Tokenizer::new(&with_scheme("gpt-2")).unwrap();
    let render =
        |source: &str| ChatTemplate::new(source)?.render(&tokenizer, &[Message::new("user", " <é>,\n ")], true);
    assert_eq!(render("{{ messages | tojson }}").unwrap(), r#"[{"role": "user", "content": " <é>,\n "}]"#);
    assert_eq!(render("{{ {'a': ['\\t']} | tojson(indent=2) }}").unwrap(), "{\n  \"a\": [\n    \"\\t\"\n  ]\n}");
    assert_eq!(render("  {% generation %}\n{{ messages[0].content.strip() }}{% endgeneration %}").unwrap(), "<é>,");
    assert_eq!(render("{{ strftime_now('%Y') }}").unwrap().len(), 4);
    let doubling = |start| {
        format!(
            "{{% set n = namespace(x={start}) %}}{{% for _ in range(64) %}}{{% set n.x = n.x + n.x %}}{{% endfor %}}{{{{ n.x }}}}"
        )
    };
    for greedy in [
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
        "{% for a in range(9999) %}{{ 'x' * 99999 }}{% endfor %}",
        &doubling("'x'"),
        "{{ ('x' * 99999).replace('x', 'x' * 99999) }}",
        "{{ ('x' * 99999).join(['x'] * 99999) }}",
    ] {
        assert!(render(greedy).unwrap_err().contains("steps"), "{greedy}");
    }
    for uncounted in [
        &doubling("[1]"),
        "{% set n = namespace() %}{% set n.x = n %}{{ n }}",
        "{{ (['x' * 99999] * 99999) | tojson }}",
        &format!("{{{{ a{} }}}}", "+a".repeat(1_000_000)),
    ] {
        assert!(render(uncounted).unwrap_err().contains("the chat template"), "{uncounted:.80}");
    }
}
