//! What transformers adds to Jinja, and what templates expect of Python.

use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;

pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    environment.add_filter("tojson", to_json);
}

pub(super) fn failure(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// Python's `json.dumps`: a space after each separator, and HTML left alone.
fn to_json(value: Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?;
    let unit = " ".repeat(indent.unwrap_or(0).min(16));
    let mut text = Vec::new();
    let formatter = serde_json::ser::PrettyFormatter::with_indent(unit.as_bytes());
    value
        .serialize(&mut serde_json::Serializer::with_formatter(&mut text, formatter))
        .map_err(failure)?;
    let text = String::from_utf8_lossy(&text);
    // A line end inside a JSON string is escaped, so each one here is the formatter's.
    Ok(if indent.is_some() {
        text.into_owned()
    } else {
        text.replace(",\n", ", ").replace('\n', "")
    })
}
