//! Handles method calls in a template, such as `message.get('name')`, which minijinja does not provide itself.
//!
//! This file has the methods of Python's lists and dicts, and passes calls on strings to `strings`. Methods that mutate
//! their object, such as `append`, are left out, because Jinja's sandbox forbids them too.

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::arguments::bind;
use super::fuel::charge_fuel;
use super::{is_dict, strings, template_error};

/// Evaluates `receiver.method(arguments)`. Methods that are not implemented here go to minijinja's `pycompat`.
pub(super) fn call_method(
    state: &mut State,
    receiver: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    if let Some(text) = receiver.as_str() {
        return strings::call_method(state, text, method, arguments);
    }
    let is_list = receiver.kind() == ValueKind::Seq;
    match method {
        // Lists and dicts are immutable here, so each can serve as its own copy.
        "copy" if is_list || is_dict(receiver) => Ok(receiver.clone()),
        "index" if is_list => list_index(state, receiver, arguments),
        "get" if is_dict(receiver) => dict_get(receiver, arguments),
        _ => pycompat::unknown_method_callback(state, receiver, method, arguments),
    }
}

/// Implements `list.index(value)`, which returns the position of the first equal item.
fn list_index(state: &mut State, list: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [wanted] = bind(arguments, ["value"])?;
    let wanted = wanted.unwrap_or_default();
    for (index, item) in list.try_iter()?.enumerate() {
        charge_fuel(state, 1)?;
        if state.perform_test("eq", &[item, wanted.clone()])? {
            return Ok(index.into());
        }
    }
    Err(template_error("the value is not in the list"))
}

/// Implements `dict.get(key, default=None)`.
fn dict_get(dict: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [key, default] = bind(arguments, ["key", "default"])?;
    if let (Some(dict), Some(key)) = (dict.as_object(), key)
        && let Some(item) = dict.get_value(&key)
    {
        return Ok(item);
    }
    let python_none = Value::from(());
    Ok(default.unwrap_or(python_none))
}
