//! Jinja's built-in filters for chat templates, as in `{{ message.content | trim }}`.
//!
//! This file has the filters that minijinja lacks, implements differently from Python's Jinja, or runs without charging
//! enough fuel (the budget that limits a template's work). Each function is named after its filter, and takes the value
//! on the left of the `|` and then the filter's arguments.

use std::sync::Arc;

use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters as builtin};

use super::arguments::{bind, is_truthy, optional_integer, optional_value};
use super::fuel::{charge_fuel, require_fuel_for};
use super::{json, print, strings, template_error};

/// A filter's implementation takes the filtered value, and the arguments in the form that [`bind`] reads.
type Filter = fn(&mut State, &Value, &[Value]) -> Result<Value, Error>;

/// These filters replace or add to minijinja's. `e` and `d` are Jinja's short names for `escape` and `default`.
const FILTERS: [(&str, Filter); 25] = [
    ("tojson", json::tojson),
    ("string", string),
    ("safe", safe),
    ("escape", escape),
    ("e", escape),
    ("default", default),
    ("d", default),
    ("trim", trim),
    ("title", title),
    ("center", center),
    ("indent", indent),
    ("truncate", truncate),
    ("wordcount", wordcount),
    ("format", format),
    ("join", join),
    ("sort", sort),
    ("dictsort", dictsort),
    ("batch", batch),
    ("random", random),
    ("int", int),
    ("float", float),
    ("upper", upper),
    ("lower", lower),
    ("capitalize", capitalize),
    ("replace", replace),
];

/// Registers all filters of this file in `environment`.
pub(super) fn install(environment: &mut Environment) {
    for (name, filter) in FILTERS {
        environment.add_filter(
            name,
            move |state: &mut State, value: Value, rest: Rest<ValueOrKwargs>| {
                filter(state, &value, &rest.into_values())
            },
        );
    }
    // In Jinja, these filters return generators.
    for (name, filter) in [
        ("select", Value::from_function(builtin::select)),
        ("reject", Value::from_function(builtin::reject)),
        ("selectattr", Value::from_function(builtin::selectattr)),
        ("rejectattr", Value::from_function(builtin::rejectattr)),
        ("map", Value::from_function(map)),
        ("unique", Value::from_function(builtin::unique)),
    ] {
        environment.add_filter(name, move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            call_as_generator(state, &filter, arguments.into_values())
        });
    }
}

/// Calls `filter`, whose first argument is a list and which returns one, and wraps the result in a [`Generator`].
fn call_as_generator(state: &mut State, filter: &Value, mut arguments: Vec<Value>) -> Result<Value, Error> {
    // In these filters, Jinja treats any false value, such as `None`, as an empty list.
    if let Some(items) = arguments.first_mut()
        && !items.is_true()
    {
        *items = Value::UNDEFINED;
    }
    let items = filter.call(state, &arguments)?;
    charge_fuel(state, list_bytes(&items))?;
    Ok(Value::from_object(Generator(items)))
}

/// Returns the memory that the slots of a list take, without anything that its items point to.
fn list_bytes(list: &Value) -> usize {
    list.len().unwrap_or(0).saturating_mul(size_of::<Value>())
}

/// Wraps a list so that it is true even when it is empty, as a Python generator is.
#[derive(Debug)]
struct Generator(Value);

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        match self.0.as_object() {
            Some(items) => Enumerator::Iter(items.try_iter().unwrap_or_else(|| Box::new(std::iter::empty()))),
            None => Enumerator::Empty,
        }
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        self.0.len()
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

/// Converts positional arguments to keyword arguments with the given `names`. Some of minijinja's filters accept only
/// by keyword what Jinja also accepts by position.
fn to_keywords<const N: usize>(arguments: &[Value], names: [&'static str; N]) -> Result<Kwargs, Error> {
    let mut keywords = Vec::new();
    for (name, argument) in names.into_iter().zip(bind(arguments, names)?) {
        if let Some(value) = argument {
            keywords.push((name, value));
        }
    }
    Ok(keywords.into_iter().collect())
}

/// Applies the named filter to each item. minijinja's `map` does not pass keyword arguments on to that filter, so it is
/// used only for the form `map(attribute=...)`.
fn map(state: &mut State, items: Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let mut arguments = arguments.into_values();
    let Some(filter) = arguments.first().and_then(Value::to_str) else {
        arguments.insert(0, items);
        return Value::from_function(builtin::map).call(state, &arguments);
    };
    let mut results = Vec::new();
    for item in items.try_iter()? {
        charge_fuel(state, 1 + item.as_str().map_or(0, str::len))?;
        // The item takes the place of the filter's name, ahead of the remaining arguments.
        arguments[0] = item;
        let result = state.apply_filter(&filter, &arguments)?;
        let bytes = match result.as_str() {
            Some(text) => text.len(),
            None => list_bytes(&result),
        };
        charge_fuel(state, bytes)?;
        results.push(result);
    }
    Ok(results.into())
}

/// Converts a value as Python's `str` does. A string is returned as it is, so it stays marked as safe if it was.
fn string(state: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    if value.kind() == ValueKind::String {
        return Ok(value.clone());
    }
    Ok(print::python_str(state, value)?.into())
}

/// Converts a value to a string that is marked as needing no HTML escaping.
fn safe(state: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    Ok(Value::from_safe_string(print::python_str(state, value)?.into()))
}

/// Escapes a value for HTML, and marks the result as safe.
fn escape(state: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    print::escape_html(state, value).map(Value::from_safe_string)
}

/// Replaces an undefined value by `default_value`. With `boolean=true`, it replaces any false value too.
fn default(_: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [default, also_if_false] = bind(arguments, ["default_value", "boolean"])?;
    if value.is_undefined() || (is_truthy(&also_if_false) && !value.is_true()) {
        return Ok(default.unwrap_or("".into()));
    }
    Ok(value.clone())
}

/// Strips white space, or the given characters, from both ends. A string that is marked as safe stays so.
fn trim(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let text = print::python_str(state, value)?;
    let trimmed = strings::call_method(state, &text, "strip", arguments)?;
    if value.is_safe() {
        return safe(state, &trimmed, &[]);
    }
    Ok(trimmed)
}

fn upper(state: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    strings::call_method(state, &print::python_str(state, value)?, "upper", &[])
}

fn lower(state: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    strings::call_method(state, &print::python_str(state, value)?, "lower", &[])
}

fn capitalize(state: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    strings::call_method(state, &print::python_str(state, value)?, "capitalize", &[])
}

/// Capitalizes each word. Unlike `str.title`, it starts a word only after white space, a hyphen or an opening bracket.
fn title(state: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    let mut titled = String::new();
    for word in print::python_str(state, value)?.split_inclusive(|c: char| c.is_whitespace() || "-({[<".contains(c)) {
        let mut letters = word.chars();
        if let Some(first) = letters.next() {
            titled.extend(first.to_uppercase());
        }
        titled.push_str(&letters.as_str().to_lowercase());
    }
    Ok(titled.into())
}

/// Pads a value with spaces on both sides to `width` characters, which defaults to 80 as in Jinja.
fn center(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [width] = bind(arguments, ["width"])?;
    let text = print::python_str(state, value)?;
    strings::call_method(state, &text, "center", &[width.unwrap_or(80.into())])
}

/// Indents each line by `width`, which is a number of spaces or a string. The first line is indented only with
/// `first=true`, and empty lines only with `blank=true`.
fn indent(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [width, first, blank] = bind(arguments, ["width", "first", "blank"])?;
    let indentation = match optional_value(&width).and_then(Value::as_str) {
        Some(indentation) => indentation.to_owned(),
        None => {
            let width = optional_integer(&width)?.unwrap_or(4).max(0) as usize;
            charge_fuel(state, width)?;
            " ".repeat(width)
        }
    };
    let mut indented = String::new();
    // Splitting into lines drops a final newline, so one is added to preserve any that the text ends with.
    let text = print::python_str(state, value)?.into_owned() + "\n";
    for (index, line) in strings::split_lines(&text, /* keep_ends */ false).enumerate() {
        let is_indented = if index == 0 {
            is_truthy(&first)
        } else {
            is_truthy(&blank) || !line.is_empty()
        };
        if index > 0 {
            indented.push('\n');
        }
        if is_indented {
            require_fuel_for(state, indented.len() + indentation.len())?;
            indented.push_str(&indentation);
        }
        indented.push_str(line);
    }
    Ok(indented.into())
}

/// Shortens a string to about `length` characters. This is minijinja's filter, with positional arguments allowed.
fn truncate(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let keywords = to_keywords(arguments, ["length", "killwords", "end", "leeway"])?;
    minijinja_contrib::filters::truncate(state, value, keywords)
}

/// Counts the runs of letters, digits and underscores.
fn wordcount(state: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    let text = print::python_str(state, value)?;
    let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    Ok(words.filter(|word| !word.is_empty()).count().into())
}

/// Formats `values` with a printf-style `format` string. The `%` operator on strings uses this too.
pub(super) fn format(state: &mut State, format: &Value, values: &[Value]) -> Result<Value, Error> {
    let mut arguments = vec![format.clone()];
    arguments.extend_from_slice(values);
    Value::from_function(builtin::format).call(state, &arguments)
}

/// Joins the items with the separator `d`. With `attribute`, it joins that attribute of each item.
fn join(state: &mut State, items: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [separator, attribute] = bind(arguments, ["d", "attribute"])?;
    let separator = separator.unwrap_or_default();
    let separator = print::python_str(state, &separator)?;
    let mut items = items.clone();
    if let Some(attribute) = optional_value(&attribute) {
        let keywords: Kwargs = [("attribute", attribute.clone())].into_iter().collect();
        items = state.apply_filter("map", &[items, keywords.into()])?;
    }
    let mut joined = String::new();
    for (index, item) in items.try_iter()?.enumerate() {
        let item = print::python_str(state, &item)?;
        charge_fuel(state, 1)?;
        require_fuel_for(state, joined.len() + separator.len() + item.len())?;
        if index > 0 {
            joined.push_str(&separator);
        }
        joined.push_str(&item);
    }
    Ok(joined.into())
}

/// Sorts a list. This is minijinja's filter, with positional arguments allowed.
fn sort(state: &mut State, items: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let keywords = to_keywords(arguments, ["reverse", "case_sensitive", "attribute"])?;
    builtin::sort(state, items.clone(), keywords)
}

/// Sorts a dict into a list of key-value pairs, after charging fuel for the n log n comparisons.
fn dictsort(state: &mut State, dict: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let len = dict.len().unwrap_or(0) as u64;
    state.consume_fuel(len * u64::from(len.max(2).ilog2()))?;
    builtin::dictsort(dict, to_keywords(arguments, ["case_sensitive", "by", "reverse"])?)
}

/// Cuts a list into lists of `linecount` items, and pads the last one with `fill_with` if that is given.
fn batch(state: &mut State, items: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [count, filler] = bind(arguments, ["linecount", "fill_with"])?;
    let count = count.ok_or_else(|| template_error("batch needs a count"))?.try_into()?;
    builtin::batch(state, items.clone(), count, optional_value(&filler).cloned())
}

/// Picks a random item, or returns an undefined value if there is none.
fn random(state: &mut State, items: &Value, _: &[Value]) -> Result<Value, Error> {
    let items = builtin::list(state, items.clone())?;
    match items.len() {
        Some(len @ 1..) => items.get_item_by_index(fastrand::usize(..len)),
        _ => Ok(Value::UNDEFINED),
    }
}

/// Trims a string before it is parsed as a number, since Python ignores white space around one.
fn trim_if_string(value: &Value) -> Value {
    match value.as_str() {
        Some(text) => text.trim().into(),
        None => value.clone(),
    }
}

/// Converts a value to an integer. Anything that cannot be converted gives `default`, whereas minijinja's filter falls
/// back on it only for strings.
fn int(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [default, base] = bind(arguments, ["default", "base"])?;
    let default = default.unwrap_or(0.into());
    let base = optional_integer(&base)?.map(|base| base as u32);
    let no_keywords = to_keywords(&[], [])?;
    Ok(builtin::int(state, &trim_if_string(value), Some(default.clone()), base, no_keywords).unwrap_or(default))
}

/// Converts a value to a float. Anything that cannot be converted gives `default`.
fn float(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [default] = bind(arguments, ["default"])?;
    let default = default.unwrap_or(0.0.into());
    let no_keywords = to_keywords(&[], [])?;
    Ok(builtin::float(state, &trim_if_string(value), Some(default.clone()), no_keywords).unwrap_or(default))
}

/// Replaces `old` by `new`, at most `count` times. Unlike `str.replace`, it first converts its operands to strings.
fn replace(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [Some(old), Some(new), count] = bind(arguments, ["old", "new", "count"])? else {
        return Err(template_error("replace needs the old text and the new"));
    };
    let arguments = [
        string(state, &old, &[])?,
        string(state, &new, &[])?,
        count.unwrap_or_default(),
    ];
    strings::call_method(state, &print::python_str(state, value)?, "replace", &arguments)
}
