//! Tests that [`CallParser`] finds the same tool calls in every syntax, however the answer is cut into pieces.

use std::sync::Arc;

use serde_json::json;

use super::*;

/// Returns one tool, `f`, with a string, an integer and a nullable string as its parameters.
fn tools() -> Arc<[Tool]> {
    let properties = json!({"city": {"type": "string"}, "n": {"type": "integer"}, "zip": {"type": ["string", "null"]}});
    [Tool {
        name: "f".into(),
        parameters: json!({"type": "object", "properties": properties}),
    }]
    .into()
}

/// Streams `characters` through a parser, `piece_len` at a time. Returns `[text, [[name, arguments], ...]]`.
fn parse_in_pieces(syntax: Syntax, characters: &[char], piece_len: usize) -> Json {
    let mut parser = CallParser::new(syntax, tools());
    let mut outputs = Vec::new();
    for piece in characters.chunks(piece_len) {
        outputs.push(parser.push(&piece.iter().collect::<String>(), false));
    }
    outputs.push(parser.push("", true));

    let mut all_text = String::new();
    let mut all_calls = Vec::new();
    for (text, calls) in outputs {
        all_text += &text;
        all_calls.extend(calls.into_iter().map(|call| json!([call.name, call.arguments])));
    }
    json!([all_text, all_calls])
}

/// Parses `answer` as [`parse_in_pieces`] does, and asserts that every piece length gives the same result.
fn parse(syntax: Syntax, answer: &str) -> Json {
    let characters: Vec<char> = answer.chars().collect();
    let whole = parse_in_pieces(syntax, &characters, characters.len());
    for piece_len in 1..characters.len() {
        assert_eq!(
            parse_in_pieces(syntax, &characters, piece_len),
            whole,
            "in pieces of {piece_len}"
        );
    }
    whole
}

#[test]
fn each_syntax_gives_the_same_call() {
    for (syntax, answer) in [
        (
            Syntax::Json,
            "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"city\": \"Tromsø\", \"n\": 2}}\n</tool_call>\n",
        ),
        (
            Syntax::Tagged,
            "<tool_call>\n<function=f>\n<parameter=city>\nTromsø\n</parameter>\n<parameter=n>\n2\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            Syntax::Llama3,
            r#" {"name": "f", "parameters": {"city": "Tromsø", "n": 2}}"#,
        ),
        (
            Syntax::Gemma4,
            r#"<|tool_call>call:f{city:<|"|>Tromsø<|"|>,n:2}<tool_call|>"#,
        ),
    ] {
        assert_eq!(parse(syntax, answer), json!(["", [["f", {"city": "Tromsø", "n": 2}]]]));
    }
}

#[test]
fn text_is_separated_from_several_calls() {
    let call = r#"<tool_call>{"name": "f", "arguments": {"city": "</tool_call>"}}</tool_call>"#;
    let expected = json!(["f", {"city": "</tool_call>"}]);
    assert_eq!(
        parse(Syntax::Json, &format!("If a <b, then:\n\n{call}\n{call}")),
        json!(["If a <b, then:", [expected, expected]])
    );
}

#[test]
fn a_malformed_call_does_not_swallow_the_next_one() {
    let broken = "<tool_call>{\"name\":</tool_call>";
    assert_eq!(
        parse(
            Syntax::Json,
            &format!("{broken}\n<tool_call>{{\"name\": \"f\"}}</tool_call>")
        ),
        json!([broken, [["f", {}]]])
    );
}

#[test]
fn what_only_looks_like_a_call_stays_text() {
    let too_deep = format!(
        "<|tool_call>call:f{{a:{}{}}}<tool_call|>",
        "[".repeat(70),
        "]".repeat(70)
    );
    for (syntax, answer) in [
        (Syntax::Json, "So <tool_call>{\"name\": </tool_call> it ends \n"),
        (Syntax::Json, "cut <tool_c"),
        (Syntax::Tagged, "<tool_call>\n<function=f>\n<parameter=n>\n2"),
        (Syntax::Llama3, r#"{"name": "Ada", "parameters": {}}"#),
        (Syntax::Llama3, r#"Use {"name": "f", "parameters": {}}"#),
        (Syntax::Gemma4, "<|tool_call>call:f{n:two}<tool_call|>"),
        (Syntax::Gemma4, &too_deep),
    ] {
        assert_eq!(parse(syntax, answer), json!([answer, []]));
    }
}

#[test]
fn values_keep_their_types() {
    let tagged = |key: &str, value: &str| {
        let call = format!("<tool_call><function=f><parameter={key}>\n{value}\n</parameter></function></tool_call>");
        parse(Syntax::Tagged, &call)[1][0][1][key].take()
    };
    assert_eq!(tagged("city", "7"), json!("7"));
    assert_eq!(tagged("city", " two\nlines\n"), json!(" two\nlines\n"));
    assert_eq!(tagged("city", "a</parameter> tag"), json!("a</parameter> tag"));
    assert_eq!(tagged("zip", "7"), json!("7"));
    assert_eq!(tagged("zip", "None"), json!(null));
    assert_eq!(tagged("other", "[true]"), json!([true]));

    let nested = r#"<|tool_call>call:f{a:[1.5,{b:<|"|>x:"y",}<|"|>}],<|"|>c<|"|>:false,d:{}}<tool_call|>"#;
    assert_eq!(
        parse(Syntax::Gemma4, nested)[1][0][1],
        json!({"a": [1.5, {"b": "x:\"y\",}"}], "c": false, "d": {}})
    );
}
