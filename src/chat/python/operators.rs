//! Gives Python's semantics to the operators in which minijinja differs from Jinja: `+` and `%` on strings, `~`, the
//! lookup of a dict's methods, and `for` over a string.
//!
//! minijinja has no hook for operators. So the sandbox calls [`replace_operators`] on the compiled template, which
//! turns their instructions into calls of the functions in this file.

use std::fmt;
use std::sync::Arc;

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::{Object, ObjectRepr, Rest, ValueKind};
use minijinja::{Environment, Error, State, Value};

use super::fuel::require_fuel_for;
use super::{filters, is_dict, print, template_error};
use crate::chat::bytecode::{self, Addresses, NO_CACHE_SLOT};

// The operators are registered as global functions under these names. The hyphen keeps a template from naming them.
const ADD: &str = "-add";
const CONCATENATE: &str = "-concatenate";
const INTERPOLATE: &str = "-interpolate";
const GET_ATTRIBUTE: &str = "-attribute";
const GET_ITEM: &str = "-item";

/// The methods of a dict that a template may name without calling them.
const DICT_METHODS: [&str; 4] = ["items", "keys", "values", "get"];

/// An operator's implementation takes the left and the right operand.
type Operator = fn(&mut State, &Value, &Value) -> Result<Value, Error>;

/// This table pairs the name of each operator's global function with its implementation.
const OPERATORS: [(&str, Operator); 5] = [
    (ADD, add),
    (CONCATENATE, concatenate),
    (INTERPOLATE, interpolate),
    (GET_ATTRIBUTE, get_attribute),
    (GET_ITEM, get_item),
];

/// Registers the functions that the patched bytecode calls.
pub(super) fn install(environment: &mut Environment) {
    for (name, operator) in OPERATORS {
        environment.add_function(name, move |state: &mut State, operands: Rest<Value>| {
            match &operands[..] {
                [left, right] => operator(state, left, right),
                _ => Err(template_error("an operator needs two operands")),
            }
        });
    }
}

/// Whether `function` names one of the operators. None of them creates a container, so the sandbox need not check the
/// size of their results.
pub(in crate::chat) fn is_operator(function: &str) -> bool {
    OPERATORS.iter().any(|(name, _)| *name == function)
}

/// Patches a compiled template so that it uses the operators in this file.
pub(in crate::chat) fn replace_operators(instructions: &mut Instructions) {
    use Instruction as I;
    // A subscript such as `x['items']` compiles to a `LoadConst` of the key, directly followed by `GetItem`.
    let mut previous_loads_method_name = false;
    bytecode::replace_instructions(instructions, |original, addresses| {
        let replacement = match original {
            I::Add => Some(call_if_left_is_string(ADD, original, addresses)),
            I::Rem => Some(call_if_left_is_string(INTERPOLATE, original, addresses)),
            I::StringConcat => Some(vec![call_operator(CONCATENATE)]),
            I::GetAttr(name) if DICT_METHODS.contains(name) => {
                Some(vec![I::LoadConst((*name).into()), call_operator(GET_ATTRIBUTE)])
            }
            I::GetItem if previous_loads_method_name => Some(vec![call_operator(GET_ITEM)]),
            I::PushLoop(_) => Some(loop_over_string_as_list(original, addresses)),
            _ => None,
        };
        previous_loads_method_name = matches!(original, I::LoadConst(key) if is_dict_method_name(key));
        replacement
    });
}

/// Returns the instruction that calls an operator's function on the top two values of the VM's stack.
fn call_operator(function: &str) -> Instruction<'_> {
    Instruction::CallFunction(function, Some(2))
}

/// Returns bytecode that calls `function` if the left operand is a string, and otherwise runs the `original`
/// instruction.
fn call_if_left_is_string<'a>(
    function: &'a str,
    original: &Instruction<'a>,
    addresses: Addresses,
) -> Vec<Instruction<'a>> {
    use Instruction as I;
    /// The branch for other operands starts at this index in the sequence below.
    const NOT_A_STRING: u32 = 7;
    vec![
        // The left operand lies under the right one, so it is swapped to the top for the test.
        I::Swap,
        I::DupTop,
        I::PerformTest("string", Some(1), NO_CACHE_SLOT),
        I::JumpIfFalse(addresses.start + NOT_A_STRING),
        // It is a string: swap the operands back and call the function.
        I::Swap,
        call_operator(function),
        I::Jump(addresses.next),
        // It is not a string: swap the operands back and let minijinja handle them.
        I::Swap,
        original.clone(),
    ]
}

/// Returns bytecode that converts a string to a list of characters before `push_loop` starts a loop over it. minijinja
/// does not know the length of a string that it iterates over, so `loop.last` would otherwise never be true.
fn loop_over_string_as_list<'a>(push_loop: &Instruction<'a>, addresses: Addresses) -> Vec<Instruction<'a>> {
    use Instruction as I;
    /// The original instruction has this index in the sequence below.
    const START_LOOP: u32 = 4;
    vec![
        I::DupTop,
        I::PerformTest("string", Some(1), NO_CACHE_SLOT),
        I::JumpIfFalse(addresses.start + START_LOOP),
        I::ApplyFilter("list", Some(1), NO_CACHE_SLOT),
        push_loop.clone(),
    ]
}

fn is_dict_method_name(key: &Value) -> bool {
    key.as_str().is_some_and(|key| DICT_METHODS.contains(&key))
}

/// Implements `string + right`. If either string is marked as safe, Jinja HTML-escapes the other, even when
/// auto-escaping is off.
fn add(state: &mut State, left: &Value, right: &Value) -> Result<Value, Error> {
    if right.kind() != ValueKind::String {
        return Err(template_error(format!(
            "tried to use + operator on a string and {}",
            right.kind()
        )));
    }
    if left.is_safe() || right.is_safe() {
        let text = print::escape_html(state, left)? + &print::escape_html(state, right)?;
        return Ok(Value::from_safe_string(text));
    }
    concatenate(state, left, right)
}

/// Implements `left ~ right`, which converts both operands as Python's `str` does.
fn concatenate(state: &mut State, left: &Value, right: &Value) -> Result<Value, Error> {
    let left = print::python_str(state, left)?;
    let right = print::python_str(state, right)?;
    require_fuel_for(state, left.len() + right.len())?;
    Ok([left, right].concat().into())
}

/// Implements `format % values`, where `values` is a tuple or a single value.
fn interpolate(state: &mut State, format: &Value, values: &Value) -> Result<Value, Error> {
    let values = if values.is_tuple() {
        values.try_iter()?.collect()
    } else {
        vec![values.clone()]
    };
    filters::format(state, format, &values)
}

/// The value of a dict's method that is named but not called, as in `arguments.items is defined`.
#[derive(Debug)]
struct BoundMethod {
    name: Value,
}

impl Object for BoundMethod {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "<built-in method {} of dict object>", self.name)
    }
}

/// Implements `receiver.name`, where `name` is in [`DICT_METHODS`]. After a dot, Jinja prefers a dict's method to an
/// item of the same name.
fn get_attribute(_: &mut State, receiver: &Value, name: &Value) -> Result<Value, Error> {
    if is_dict(receiver) {
        return Ok(Value::from_object(BoundMethod { name: name.clone() }));
    }
    receiver.get_item(name)
}

/// Implements `receiver[key]`. In brackets, Jinja prefers the item, and falls back on the method if there is none.
fn get_item(state: &mut State, receiver: &Value, key: &Value) -> Result<Value, Error> {
    let item = receiver.get_item(key)?;
    if item.is_undefined() && is_dict_method_name(key) {
        return get_attribute(state, receiver, key);
    }
    Ok(item)
}
