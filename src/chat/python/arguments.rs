//! Binds the arguments of a Jinja filter or method to its parameters as Python does, and converts them to Rust types.
//!
//! minijinja passes arguments as a slice, with any keyword arguments in one last value. [`bind`] turns that into one
//! `Option<Value>` for each parameter, which is `None` if the argument was omitted. The other functions read those.

use minijinja::value::Kwargs;
use minijinja::{Error, Value};

use super::template_error;

/// Returns the argument for each parameter in `names`, whether it was given by position or by keyword. Fails if there
/// are too many positional arguments, or if a keyword is left over.
pub(super) fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Option<Value>; N], Error> {
    let (positional, keywords) = match arguments {
        [positional @ .., last] if last.is_kwargs() => (positional, Some(Kwargs::try_from(last.clone())?)),
        _ => (arguments, None),
    };
    if positional.len() > N {
        return Err(template_error(format!("it takes at most {N} arguments")));
    }
    let mut bound = std::array::from_fn(|index| positional.get(index).cloned());
    if let Some(keywords) = keywords {
        for (slot, name) in bound.iter_mut().zip(names) {
            if slot.is_none() && keywords.has(name) {
                *slot = Some(keywords.get(name)?);
            }
        }
        keywords.assert_all_used()?;
    }
    Ok(bound)
}

/// Returns the argument, unless it was omitted or is Python's `None`.
pub(super) fn optional_value(argument: &Option<Value>) -> Option<&Value> {
    argument.as_ref().filter(|value| !value.is_none())
}

/// Whether the argument was given and is true by Python's rules.
pub(super) fn is_truthy(argument: &Option<Value>) -> bool {
    argument.as_ref().is_some_and(Value::is_true)
}

/// Reads an integer argument that may be omitted or `None`.
pub(super) fn optional_integer(argument: &Option<Value>) -> Result<Option<i64>, Error> {
    match optional_value(argument) {
        Some(value) => Ok(Some(i64::try_from(value.clone())?)),
        None => Ok(None),
    }
}

/// Reads a string argument that may be omitted or `None`.
pub(super) fn optional_string(argument: &Option<Value>) -> Result<Option<&str>, Error> {
    match optional_value(argument) {
        Some(_) => required_string(argument).map(Some),
        None => Ok(None),
    }
}

/// Reads a string argument that must be given.
pub(super) fn required_string(argument: &Option<Value>) -> Result<&str, Error> {
    let string = argument.as_ref().and_then(Value::as_str);
    string.ok_or_else(|| template_error("it needs a string as its argument"))
}
