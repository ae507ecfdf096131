//! Makes the template engine behave as Python's Jinja does, with what transformers adds to that.
//!
//! `testdata/golden/jinja.json` holds what Jinja itself gives for each test, filter, method and operator.

mod call;
mod filters;
mod json;
mod methods;
mod operators;
mod print;
mod strings;
#[cfg(test)]
mod tests;

use jiff::civil::DateTime;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::machinery::{self, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, Value};

pub(super) use operators::{is_operator, replace_operators};

pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(methods::call);
    environment.set_formatter(|output, state, value| Ok(output.write_str(&print::str(state, value)?)?));
    filters::install(environment);
    operators::install(environment);

    environment.add_test("iterable", |value: &Value| {
        is_sequence(value) || value.kind() == ValueKind::Iterable
    });
    environment.add_test("sequence", is_sequence);
    environment.add_test("mapping", is_dict);
    environment.add_test("callable", is_callable);

    environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
    environment.add_function("dict", dict);
    environment.add_function("namespace", |state: &mut State, arguments: Rest<ValueOrKwargs>| {
        let members = dict(state, arguments)?;
        Value::from_function(minijinja::functions::namespace).call(state, &[members])
    });
    environment.add_function("joiner", |separator: Option<String>| {
        minijinja_contrib::globals::joiner(separator.map(Value::from))
    });
    environment.add_function("strftime_now", |state: &State, format: &str| {
        // A directive of five bytes can ask for a width of 255.
        call::check_room(state, format.len().saturating_mul(64))?;
        strftime(format, jiff::ZonedDateTime::now().datetime())
    });
}

/// Jinja allows Python's colon at the end of a tag, as in `{% else: %}`. Each such colon becomes a space.
pub(super) fn without_block_colons(source: &str, syntax: SyntaxConfig) -> String {
    let mut result = source.to_owned();
    let mut colon = None;
    for (token, span) in machinery::tokenize(source, false, syntax).map_while(Result::ok) {
        if let (Token::BlockEnd, Some(at)) = (&token, colon) {
            result.replace_range(at..=at, " ");
        }
        colon = matches!(token, Token::Colon).then_some(span.start_offset as usize);
    }
    result
}

pub(super) fn failure(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// Whether `value` is one of the engine's own objects, such as a `Namespace`, a `Loop` or a `Macro`.
pub(super) fn is_engine_object(value: &Value, name: &str) -> bool {
    value
        .as_object()
        .is_some_and(|object| object.type_name().rsplit("::").next() == Some(name))
}

/// The engine takes all that has attributes for a map.
fn is_dict(value: &Value) -> bool {
    value.kind() == ValueKind::Map
        && !["Namespace", "Loop", "Macro"]
            .iter()
            .any(|name| is_engine_object(value, name))
}

/// To Jinja, whatever has a length and can be indexed is a sequence.
fn is_sequence(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq) || is_dict(value)
}

/// The only plain objects that a template meets are functions and methods.
fn is_callable(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Undefined | ValueKind::Plain)
        || is_engine_object(value, "Macro")
        || is_engine_object(value, "Loop")
}

/// Python's `dict` takes a dict or a list of pairs, and then keywords.
fn dict(state: &State, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let mut pairs = Vec::new();
    for argument in arguments.into_values() {
        for item in argument.try_iter()? {
            call::pay(state, 1)?;
            if argument.kind() == ValueKind::Map {
                pairs.push((item.clone(), argument.get_item(&item)?));
            } else if item.len() == Some(2) {
                pairs.push((item.get_item_by_index(0)?, item.get_item_by_index(1)?));
            } else {
                return Err(failure("a dict is made from pairs of a key and a value"));
            }
        }
    }
    Ok(Value::from_pairs(pairs))
}

/// As Python formats a time with no zone, in the C locale. A directive that it does not know stays as it is.
fn strftime(format: &str, time: DateTime) -> Result<String, Error> {
    let config = Config::new().custom(PosixCustom::new()).lenient(true);
    let mut parts = Vec::new();
    for part in format.split("%%") {
        let part = part.replace("%z", "").replace("%Z", "").replace("%f", "%6f");
        parts.push(
            BrokenDownTime::from(time)
                .to_string_with_config(&config, part)
                .map_err(failure)?,
        );
    }
    Ok(parts.join("%"))
}
