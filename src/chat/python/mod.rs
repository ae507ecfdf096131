//! Makes minijinja, the Rust template engine, behave as Python's Jinja does under transformers.
//!
//! Chat templates are written for Python: they call its string and dict methods, and rely on how it prints values. Any
//! difference changes the prompt. `chat::sandbox` calls [`install`] on each new environment, and [`replace_operators`]
//! on each compiled template. This file has the global functions and the type tests, and its submodules have the rest.
//!
//! `testdata/golden/jinja.json` holds what Jinja itself gives for each test, filter, method and operator.

mod arguments;
mod filters;
mod fuel;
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

/// If a template is given this variable as true, `strftime_now` tells it a fixed date in place of today's.
pub(super) const FIXED_DATE_VARIABLE: &str = "ggmill_fixed_date";

/// Adds Python's methods, printing, filters, operators, tests and global functions to `environment`.
pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(methods::call_method);
    environment.set_formatter(|output, state, value| Ok(output.write_str(&print::python_str(state, value)?)?));
    filters::install(environment);
    operators::install(environment);

    environment.add_test("iterable", |value: &Value| {
        is_sequence(value) || value.kind() == ValueKind::Iterable
    });
    environment.add_test("sequence", is_sequence);
    environment.add_test("mapping", is_dict);
    environment.add_test("callable", is_callable);

    // transformers adds `raise_exception` and `strftime_now`. The other functions are Jinja's own.
    environment.add_function("raise_exception", |message: String| {
        Err::<Value, _>(template_error(message))
    });
    environment.add_function("dict", dict);
    environment.add_function("namespace", |state: &mut State, arguments: Rest<ValueOrKwargs>| {
        let members = dict(state, arguments)?;
        Value::from_function(minijinja::functions::namespace).call(state, &[members])
    });
    environment.add_function("joiner", |separator: Option<String>| {
        minijinja_contrib::globals::joiner(separator.map(Value::from))
    });
    environment.add_function("strftime_now", |state: &State, format: &str| {
        // The five bytes of a directive such as `%255d` can produce 255 bytes of output.
        const MAX_EXPANSION: usize = 64;
        fuel::require_fuel_for(state, format.len().saturating_mul(MAX_EXPANSION))?;
        if state.lookup(FIXED_DATE_VARIABLE).is_some_and(|flag| flag.is_true()) {
            return strftime(format, DateTime::constant(2025, 6, 1, 12, 0, 0, 0));
        }
        strftime(format, jiff::ZonedDateTime::now().datetime())
    });
}

/// Replaces each colon at the end of a block tag, as in `{% else: %}`, by a space. Jinja allows that colon, and
/// minijinja does not.
pub(super) fn without_block_colons(source: &str, syntax: SyntaxConfig) -> String {
    let mut result = source.to_owned();
    let mut previous_colon_offset = None;
    for (token, span) in machinery::tokenize(source, false, syntax).map_while(Result::ok) {
        if let (Token::BlockEnd, Some(offset)) = (&token, previous_colon_offset) {
            result.replace_range(offset..=offset, " ");
        }
        previous_colon_offset = match token {
            Token::Colon => Some(span.start_offset as usize),
            _ => None,
        };
    }
    result
}

/// Creates an error that stops the rendering of a template, as an exception does in Python.
pub(super) fn template_error(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// Whether `value` is one of minijinja's own objects and has the type `name`, such as `Namespace`, `Loop` or `Macro`.
/// Those types are private to minijinja, so they can be recognized only by name.
pub(super) fn is_minijinja_object(value: &Value, name: &str) -> bool {
    value
        .as_object()
        .is_some_and(|object| object.type_name().rsplit("::").next() == Some(name))
}

/// Whether `value` would be a dict in Python. minijinja also reports its own objects with attributes as maps.
fn is_dict(value: &Value) -> bool {
    value.kind() == ValueKind::Map
        && !["Namespace", "Loop", "Macro"]
            .iter()
            .any(|name| is_minijinja_object(value, name))
}

/// Implements the `sequence` test, which in Jinja is true of anything that has a length and can be indexed.
fn is_sequence(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq) || is_dict(value)
}

/// Implements the `callable` test. The only values of kind `Plain` that a template meets are functions and methods.
fn is_callable(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Undefined | ValueKind::Plain)
        || is_minijinja_object(value, "Macro")
        || is_minijinja_object(value, "Loop")
}

/// Implements Python's `dict(...)`, which takes a dict or a list of pairs, followed by keyword arguments.
fn dict(state: &State, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let mut pairs = Vec::new();
    for argument in arguments.into_values() {
        for item in argument.try_iter()? {
            fuel::charge_fuel(state, 1)?;
            if argument.kind() == ValueKind::Map {
                pairs.push((item.clone(), argument.get_item(&item)?));
            } else if item.len() == Some(2) {
                pairs.push((item.get_item_by_index(0)?, item.get_item_by_index(1)?));
            } else {
                return Err(template_error("a dict is made from pairs of a key and a value"));
            }
        }
    }
    Ok(Value::from_pairs(pairs))
}

/// Formats `time` as Python formats a naive `datetime` in the C locale. Unknown directives are left as they are.
fn strftime(format: &str, time: DateTime) -> Result<String, Error> {
    let config = Config::new().custom(PosixCustom::new()).lenient(true);
    let mut parts = Vec::new();
    // Splitting at `%%` keeps an escaped percent sign from being read as the start of a directive below.
    for part in format.split("%%") {
        // A naive time has no zone to print, and Python's `%f` always has six digits.
        let part = part.replace("%z", "").replace("%Z", "").replace("%f", "%6f");
        parts.push(
            BrokenDownTime::from(time)
                .to_string_with_config(&config, part)
                .map_err(template_error)?,
        );
    }
    Ok(parts.join("%"))
}
