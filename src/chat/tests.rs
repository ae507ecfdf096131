//! Tests that chat templates render as they do in transformers, and that the sandbox stops those that exceed its
//! limits.

use super::*;
use crate::tokenizer::Tokenizer;
use crate::tokenizer::tests::with_scheme;

/// Renders the template `source` for a conversation of one user message.
fn render(source: &str) -> Result<String, String> {
    let tokenizer = Tokenizer::new(&with_scheme("gpt-2")).unwrap();
    ChatTemplate::new(source)?.render(&tokenizer, &[Message::new("user", " <é>,\n ")], true)
}

/// Returns a template that sets `n.x` to the expression `start`, then 64 times to the expression `next`, and prints it.
fn growing_template(start: &str, next: &str) -> String {
    let grow = format!("{{% for _ in range(64) %}}{{% set n.x = {next} %}}{{% endfor %}}");
    format!("{{% set n = namespace(x={start}) %}}{grow}{{{{ n.x ~ '' }}}}")
}

#[test]
fn templates_render_as_in_python() {
    for (source, expected) in [
        (
            "{{ messages | tojson }}",
            r#"[{"role": "user", "content": " <é>,\n "}]"#,
        ),
        (
            "{{ {'a': ['\\t']} | tojson(indent=2) }}",
            "{\n  \"a\": [\n    \"\\t\"\n  ]\n}",
        ),
        (
            "  {% generation %}\n{{ messages[0].content.strip() }}{% endgeneration %}",
            "<é>,",
        ),
        ("{{ strftime_now('%Y') | length }}", "4"),
        (
            "{% macro m(a, b=2) %}{{ a + b }}{% endmacro %}{{ m(1) }} {{ m(1, b=[5][0]) }}",
            "3 6",
        ),
        (
            "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is sequence else x }}{% endfor %}",
            "123",
        ),
        (
            "{% set n = namespace(x=[]) %}{% for i in range(3) %}{% set n.x = n.x + [i] %}{% endfor %}{{ n.x[1:] }}",
            "[1, 2]",
        ),
        (
            "{% macro m(n) %}{% set n.x = 2 %}{% endmacro %}{% set n = namespace(x=1) %}{{ m(n=n) }}{{ n.x }}",
            "2",
        ),
    ] {
        assert_eq!(render(source).as_deref(), Ok(expected), "{source}");
    }
}

#[test]
fn an_error_names_its_line() {
    let error = render("one\ntwo\n{{ raise_exception('no ' ~ 'turns') }}\nfour").unwrap_err();
    assert!(error.contains("no turns") && error.contains("chat:3"), "{error}");
}

#[test]
fn a_template_that_exceeds_a_limit_is_an_ordinary_error() {
    let doubled = "{% set a = [a, a] %}".repeat(64);
    let deep_branches = format!(
        "{{% if a %}}{}{{% endif %}}{{{{ 1 / [] }}}}",
        "{%elif a%}".repeat(26_000)
    );
    for (source, expected_message) in [
        (
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
            "steps",
        ),
        ("{% for a in range(9999) %}{{ 'x' * 99999 }}{% endfor %}", "steps"),
        ("{{ ('x' * 99999).replace('x', 'x' * 99999) }}", "steps"),
        ("{{ ('x' * 99999).join(['x'] * 99999) }}", "steps"),
        (&growing_template("'x'", "n.x + n.x"), "steps"),
        (&growing_template("'x'", "n.x ~ n.x"), "steps"),
        (&growing_template("'&'", "('' | safe) + (n.x ~ n.x)"), "steps"),
        (&growing_template("'x'", "'%s%s' % (n.x, n.x)"), "the chat template"),
        ("{{ '%9999999999s' % 'x' }}", "steps"),
        ("{{ '{:9999999999}'.format('x') }}", "steps"),
        ("{{ '{:.9999999999f}'.format(1.0) }}", "steps"),
        ("{{ ('{0}' * 99999).format('x' * 99999) }}", "steps"),
        ("{{ range(99999) | map('center', 999999) }}", "steps"),
        ("{{ 'x'.zfill(9999999999) }}", "steps"),
        ("{{ 'x'.ljust(99999, 'x' * 99999) }}", "steps"),
        ("{{ 'x' | center(9999999999) }}", "steps"),
        ("{{ 'x' | indent(9999999999) }}", "steps"),
        ("{{ ('x\\n' * 99999) | indent(99999) }}", "steps"),
        ("{{ range(99999) | join('x' * 99999) }}", "steps"),
        ("{{ (',' * 9999999).split(',') }}", "steps"),
        ("{{ strftime_now('%255d' * 9999999) }}", "steps"),
        (&growing_template("[1]", "[n.x, n.x] | select"), "64.00 MiB"),
        (&growing_template("[1]", "n.x + n.x"), "64.00 MiB"),
        (&growing_template("[1]", "[n.x, n.x]"), "64.00 MiB"),
        (&growing_template("[1]", "dict(a=n.x, b=n.x)"), "64.00 MiB"),
        (&growing_template("[1]", "[[[n.x]]]"), "128 deep"),
        (&format!("{{% set a = 1 %}}{doubled}{{{{ a ~ '' }}}}"), "64.00 MiB"),
        ("{{ (['x' * 99999] * 99999) | tojson }}", "64.00 MiB"),
        ("{{ ([1] * 9999999999) ~ '' }}", "the chat template"),
        ("{{ ([1] * 9999999999) == ([1] * 9999999999) }}", "the chat template"),
        (
            "{% set n = namespace() %}{% set n.x = n %}{{ n }}",
            "inside another value",
        ),
        (
            "{% set n = namespace() %}{% set n.x = [n] %}{{ n }}",
            "inside another value",
        ),
        ("{% for x in [1] %}{{ [loop] }}{% endfor %}", "inside another value"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        (&format!("{{{{ a{} }}}}", "+a".repeat(100_000)), "4000 words"),
        (&"x".repeat(300_000), "256.00 KiB"),
        (&deep_branches, "the chat template"),
    ] {
        let error = render(source).unwrap_err();
        // On a busy machine, a large value can run into the time limit before the size limit.
        let ran_out_of_time = expected_message == "64.00 MiB" && error.contains("10 seconds");
        assert!(
            error.contains(expected_message) || ran_out_of_time,
            "{source:.80}: {error:.300}"
        );
    }
}
