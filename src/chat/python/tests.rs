//! Compares the rendering of templates with reference output that was recorded from Python's Jinja.

use minijinja::value::Serde;
use serde_json::Value as Json;

use crate::chat::{ChatTemplate, sandbox};

/// Loads the reference output, which `tools/jinja.py` writes. A template that fails in Jinja has no string as its
/// result.
fn golden() -> Json {
    serde_json::from_str(include_str!("../../../testdata/golden/jinja.json")).unwrap()
}

#[test]
fn templates_give_what_jinja_gives_and_fail_where_it_fails() {
    let golden = golden();
    let mut differences = Vec::new();
    for (source, expected) in golden["templates"].as_object().unwrap() {
        let context = Serde(&golden["context"]).into();
        let found = ChatTemplate::new(source).and_then(|template| sandbox::render(&template.source, context));
        if found.as_deref().ok() != expected.as_str() {
            differences.push(format!(
                "{source:?}\n  Jinja {:?}\n  found {found:?}",
                expected.as_str()
            ));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn times_are_formatted_as_in_python() {
    let golden = golden();
    let time = golden["time"].as_str().unwrap().parse().unwrap();
    for (format, expected) in golden["strftime"].as_object().unwrap() {
        assert_eq!(super::strftime(format, time).unwrap(), *expected, "{format}");
    }
}
