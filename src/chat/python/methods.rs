//! The methods of Python's lists and dicts. Those that change their object are left out, as Jinja's sandbox forbids them.

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::call::{bind, pay};
use super::{failure, is_dict, strings};

pub(super) fn call(state: &mut State, owner: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    if let Some(text) = owner.as_str() {
        return strings::call(state, text, method, arguments);
    }
    let is_list = owner.kind() == ValueKind::Seq;
    match method {
        // Nothing can change a list or a dict, so it serves as its own copy.
        "copy" if is_list || is_dict(owner) => Ok(owner.clone()),
        "index" if is_list => {
            let [wanted] = bind(arguments, ["value"])?;
            for (index, item) in owner.try_iter()?.enumerate() {
                pay(state, 1)?;
                if state.perform_test("eq", &[item, wanted.clone().unwrap_or_default()])? {
                    return Ok(index.into());
                }
            }
            Err(failure("the value is not in the list"))
        }
        "get" if is_dict(owner) => {
            let [key, default] = bind(arguments, ["key", "default"])?;
            let item = owner.as_object().and_then(|dict| dict.get_value(&key?));
            Ok(item.or(default).unwrap_or(Value::from(())))
        }
        _ => pycompat::unknown_method_callback(state, owner, method, arguments),
    }
}
