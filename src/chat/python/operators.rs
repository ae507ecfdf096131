//! The operators that differ from Jinja's. The engine has no hook for those, so their instructions become calls.

use std::fmt;
use std::sync::Arc;

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::{Object, ObjectRepr, Rest, ValueKind};
use minijinja::{Environment, Error, State, Value};

use super::call::check_room;
use super::{failure, filters, is_dict, print};
use crate::chat::instrument;

/// No template can spell these functions' names.
const ADD: &str = "-add";
const CONCATENATE: &str = "-concatenate";
const INTERPOLATE: &str = "-interpolate";
const ATTRIBUTE: &str = "-attribute";
const ITEM: &str = "-item";

/// The methods of a dict that a template may name without calling them.
const DICT_METHODS: [&str; 4] = ["items", "keys", "values", "get"];

type Operator = fn(&mut State, &Value, &Value) -> Result<Value, Error>;

const OPERATORS: [(&str, Operator); 5] = [
    (ADD, add),
    (CONCATENATE, concatenate),
    (INTERPOLATE, interpolate),
    (ATTRIBUTE, attribute),
    (ITEM, item),
];

pub(super) fn install(environment: &mut Environment) {
    for (name, operator) in OPERATORS {
        environment.add_function(name, move |state: &mut State, operands: Rest<Value>| {
            match &operands[..] {
                [left, right] => operator(state, left, right),
                _ => Err(failure("an operator needs two operands")),
            }
        });
    }
}

/// Whether a function stands for an operator. None of those makes a container.
pub(in crate::chat) fn is_operator(function: &str) -> bool {
    OPERATORS.iter().any(|(name, _)| *name == function)
}

pub(in crate::chat) fn replace_operators(instructions: &mut Instructions) {
    use Instruction as I;
    let call = |function| I::CallFunction(function, Some(2));
    let mut follows_method_name = false;
    instrument::replace(instructions, |original, places| {
        // With any other left operand than a string, the engine's own instruction runs.
        let for_strings = |function| {
            vec![
                I::Swap,
                I::DupTop,
                I::PerformTest("string", Some(1), !0),
                I::JumpIfFalse(places.start + 7),
                I::Swap,
                call(function),
                I::Jump(places.next),
                I::Swap,
                original.clone(),
            ]
        };
        let steps = match original {
            I::Add => Some(for_strings(ADD)),
            I::Rem => Some(for_strings(INTERPOLATE)),
            I::StringConcat => Some(vec![call(CONCATENATE)]),
            I::GetAttr(name) if DICT_METHODS.contains(name) => {
                Some(vec![I::LoadConst((*name).into()), call(ATTRIBUTE)])
            }
            I::GetItem if follows_method_name => Some(vec![call(ITEM)]),
            // The engine does not know how long a string is that it loops over, so `loop.last` would never be true.
            I::PushLoop(_) => Some(vec![
                I::DupTop,
                I::PerformTest("string", Some(1), !0),
                I::JumpIfFalse(places.start + 4),
                I::ApplyFilter("list", Some(1), !0),
                original.clone(),
            ]),
            _ => None,
        };
        follows_method_name =
            matches!(original, I::LoadConst(key) if key.as_str().is_some_and(|key| DICT_METHODS.contains(&key)));
        steps
    });
}

/// If one string is marked as safe, Jinja escapes the other, even where it escapes nothing else.
fn add(state: &mut State, left: &Value, right: &Value) -> Result<Value, Error> {
    if right.kind() != ValueKind::String {
        return Err(failure(format!(
            "tried to use + operator on a string and {}",
            right.kind()
        )));
    }
    if left.is_safe() || right.is_safe() {
        let text = print::escaped(state, left)? + &print::escaped(state, right)?;
        return Ok(Value::from_safe_string(text));
    }
    concatenate(state, left, right)
}

fn concatenate(state: &mut State, left: &Value, right: &Value) -> Result<Value, Error> {
    let (left, right) = (print::str(state, left)?, print::str(state, right)?);
    check_room(state, left.len() + right.len())?;
    Ok([left, right].concat().into())
}

fn interpolate(state: &mut State, format: &Value, values: &Value) -> Result<Value, Error> {
    let values = if values.is_tuple() {
        values.try_iter()?.collect()
    } else {
        vec![values.clone()]
    };
    filters::format(state, format, &values)
}

/// A method that is named but not called, as in `arguments.items is defined`.
#[derive(Debug)]
struct Method(Value);

impl Object for Method {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "<built-in method {} of dict object>", self.0)
    }
}

/// After a dot, a dict's method wins over an item of the same name.
fn attribute(_: &mut State, owner: &Value, name: &Value) -> Result<Value, Error> {
    if is_dict(owner) {
        return Ok(Value::from_object(Method(name.clone())));
    }
    owner.get_item(name)
}

/// In brackets, the item wins, and the method stands in for one that is missing.
fn item(state: &mut State, owner: &Value, key: &Value) -> Result<Value, Error> {
    let item = owner.get_item(key)?;
    if item.is_undefined() && key.as_str().is_some_and(|key| DICT_METHODS.contains(&key)) {
        return attribute(state, owner, key);
    }
    Ok(item)
}
