use serde_json::json;

use super::*;

fn tools() -> Arc<[Tool]> {
    let properties = json!({"city": {"type": "string"}, "n": {"type": "integer"}, "zip": {"type": ["string", "null"]}});
    [Tool {
        name: "f".into(),
        parameters: json!({"type": "object", "properties": properties}),
    }]
    .into()
}

/// The text, and each call as its name and arguments. They must not depend on how the answer is cut.
fn found(syntax: Syntax, answer: &str) -> Json {
    let characters = Vec::from_iter(answer.chars());
    let in_pieces = |len: usize| {
        let mut finder = CallParser::new(syntax, tools());
        let mut parts = Vec::from_iter(
            characters
                .chunks(len)
                .map(|run| finder.push(&String::from_iter(run), false)),
        );
        parts.push(finder.push("", true));
        let (texts, calls): (String, Vec<_>) = parts.into_iter().unzip();
        let calls = calls
            .into_iter()
            .flatten()
            .map(|call| json!([call.name, call.arguments]));
        json!([texts, Vec::from_iter(calls)])
    };
    let whole = in_pieces(characters.len());
    (1..characters.len()).for_each(|len| assert_eq!(in_pieces(len), whole, "in pieces of {len}"));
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
        assert_eq!(found(syntax, answer), json!(["", [["f", {"city": "Tromsø", "n": 2}]]]));
    }
}

#[test]
fn text_and_several_calls_come_apart() {
    let call = r#"<tool_call>{"name": "f", "arguments": {"city": "</tool_call>"}}</tool_call>"#;
    let expected = json!(["f", {"city": "</tool_call>"}]);
    assert_eq!(
        found(Syntax::Json, &format!("If a <b, then:\n\n{call}\n{call}")),
        json!(["If a <b, then:", [expected, expected]])
    );
}

#[test]
fn a_broken_call_leaves_the_next_one_whole() {
    let broken = "<tool_call>{\"name\":</tool_call>";
    assert_eq!(
        found(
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
        assert_eq!(found(syntax, answer), json!([answer, []]));
    }
}

#[test]
fn values_keep_their_types() {
    let tagged = |key: &str, value: &str| {
        let call = format!("<tool_call><function=f><parameter={key}>\n{value}\n</parameter></function></tool_call>");
        found(Syntax::Tagged, &call)[1][0][1][key].take()
    };
    assert_eq!(tagged("city", "7"), json!("7"));
    assert_eq!(tagged("city", " two\nlines\n"), json!(" two\nlines\n"));
    assert_eq!(tagged("city", "a</parameter> tag"), json!("a</parameter> tag"));
    assert_eq!(tagged("zip", "7"), json!("7"));
    assert_eq!(tagged("zip", "None"), json!(null));
    assert_eq!(tagged("other", "[true]"), json!([true]));

    let nested = r#"<|tool_call>call:f{a:[1.5,{b:<|"|>x:"y",}<|"|>}],<|"|>c<|"|>:false,d:{}}<tool_call|>"#;
    assert_eq!(
        found(Syntax::Gemma4, nested)[1][0][1],
        json!({"a": [1.5, {"b": "x:\"y\",}"}], "c": false, "d": {}})
    );
}
