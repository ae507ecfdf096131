//! What every filter and method needs: its arguments as Python binds them, and a way to pay for what it makes.

use minijinja::value::Kwargs;
use minijinja::{Error, State, Value};

use super::failure;

/// The engine's price for text.
const BYTES_PER_STEP: usize = 64;

/// The argument for each of `names`, whether it was given by position or by keyword.
pub(super) fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Option<Value>; N], Error> {
    let (positional, keywords) = match arguments {
        [positional @ .., last] if last.is_kwargs() => (positional, Some(Kwargs::try_from(last.clone())?)),
        _ => (arguments, None),
    };
    if positional.len() > N {
        return Err(failure(format!("it takes at most {N} arguments")));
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

/// `None` if the argument was left out, or is Python's `None`.
pub(super) fn given(argument: &Option<Value>) -> Option<&Value> {
    argument.as_ref().filter(|value| !value.is_none())
}

pub(super) fn flag(argument: &Option<Value>) -> bool {
    argument.as_ref().is_some_and(Value::is_true)
}

pub(super) fn integer(argument: &Option<Value>) -> Result<Option<i64>, Error> {
    given(argument).cloned().map(i64::try_from).transpose()
}

pub(super) fn optional_string(argument: &Option<Value>) -> Result<Option<&str>, Error> {
    match given(argument) {
        Some(_) => string(argument).map(Some),
        None => Ok(None),
    }
}

pub(super) fn string(argument: &Option<Value>) -> Result<&str, Error> {
    let string = argument.as_ref().and_then(Value::as_str);
    string.ok_or_else(|| failure("it needs a string as its argument"))
}

/// Takes fuel for work that the engine does not see.
pub(super) fn pay(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(bytes.div_ceil(BYTES_PER_STEP) as u64)
}

/// Fails unless the fuel that is left pays for a result of this size. The engine itself charges only once it is made.
pub(super) fn check_room(state: &State, bytes: usize) -> Result<(), Error> {
    match state.fuel_levels() {
        Some((_, left)) if (bytes / BYTES_PER_STEP) as u64 > left => pay(state, bytes),
        _ => Ok(()),
    }
}
