//! Jinja's filters, where the engine lacks them or has them otherwise.

use std::sync::Arc;

use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters as builtin};

use super::call::{bind, check_room, flag, given, integer, pay};
use super::{failure, json, print, strings};

type Filter = fn(&mut State, &Value, &[Value]) -> Result<Value, Error>;

const FILTERS: [(&str, Filter); 25] = [
    ("tojson", json::dumps),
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
    ("upper", |state, value, _| {
        strings::call(state, &print::str(state, value)?, "upper", &[])
    }),
    ("lower", |state, value, _| {
        strings::call(state, &print::str(state, value)?, "lower", &[])
    }),
    ("capitalize", |state, value, _| {
        strings::call(state, &print::str(state, value)?, "capitalize", &[])
    }),
    ("replace", replace),
];

pub(super) fn install(environment: &mut Environment) {
    for (name, filter) in FILTERS {
        environment.add_filter(
            name,
            move |state: &mut State, value: Value, rest: Rest<ValueOrKwargs>| {
                filter(state, &value, &rest.into_values())
            },
        );
    }
    for (name, filter) in [
        ("select", Value::from_function(builtin::select)),
        ("reject", Value::from_function(builtin::reject)),
        ("selectattr", Value::from_function(builtin::selectattr)),
        ("rejectattr", Value::from_function(builtin::rejectattr)),
        ("map", Value::from_function(map)),
        ("unique", Value::from_function(builtin::unique)),
    ] {
        environment.add_filter(name, move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            let mut arguments = arguments.into_values();
            // Jinja takes any false value for an empty list here.
            if let Some(items) = arguments.first_mut()
                && !items.is_true()
            {
                *items = Value::UNDEFINED;
            }
            let items = filter.call(state, &arguments)?;
            pay(state, items.len().unwrap_or(0).saturating_mul(size_of::<Value>()))?;
            Ok::<_, Error>(Value::from_object(Generator(items)))
        });
    }
}

/// A list that is true even when it is empty, as Python's generators are.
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

/// For those of the engine's filters that take by keyword alone what Jinja also takes by position.
fn keywords<const N: usize>(arguments: &[Value], names: [&'static str; N]) -> Result<Kwargs, Error> {
    let pairs = names.into_iter().zip(bind(arguments, names)?);
    Ok(pairs.filter_map(|(name, value)| Some((name, value?))).collect())
}

/// The engine's `map` does not pass keywords on to the filter that it applies.
fn map(state: &mut State, items: Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let mut arguments = arguments.into_values();
    let Some(filter) = arguments.first().and_then(Value::to_str) else {
        arguments.insert(0, items);
        return Value::from_function(builtin::map).call(state, &arguments);
    };
    let mut results = Vec::new();
    for item in items.try_iter()? {
        pay(state, 1 + item.as_str().map_or(0, str::len))?;
        arguments[0] = item;
        let result = state.apply_filter(&filter, &arguments)?;
        let bytes = match result.as_str() {
            Some(text) => text.len(),
            None => result.len().unwrap_or(0).saturating_mul(size_of::<Value>()),
        };
        pay(state, bytes)?;
        results.push(result);
    }
    Ok(results.into())
}

fn string(state: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    if value.kind() == ValueKind::String {
        return Ok(value.clone());
    }
    Ok(print::str(state, value)?.into())
}

fn safe(state: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    Ok(Value::from_safe_string(print::str(state, value)?.into()))
}

fn escape(state: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    print::escaped(state, value).map(Value::from_safe_string)
}

fn default(_: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [default, also_if_false] = bind(arguments, ["default_value", "boolean"])?;
    if value.is_undefined() || (flag(&also_if_false) && !value.is_true()) {
        return Ok(default.unwrap_or("".into()));
    }
    Ok(value.clone())
}

fn trim(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let text = print::str(state, value)?;
    let trimmed = strings::call(state, &text, "strip", arguments)?;
    if value.is_safe() {
        return safe(state, &trimmed, &[]);
    }
    Ok(trimmed)
}

/// Unlike the method of the same name, this starts a word only after white space, a hyphen or an opening bracket.
fn title(state: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    let mut titled = String::new();
    for word in print::str(state, value)?.split_inclusive(|c: char| c.is_whitespace() || "-({[<".contains(c)) {
        let mut letters = word.chars();
        titled.extend(letters.next().into_iter().flat_map(char::to_uppercase));
        titled.push_str(&letters.as_str().to_lowercase());
    }
    Ok(titled.into())
}

fn center(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [width] = bind(arguments, ["width"])?;
    let text = print::str(state, value)?;
    strings::call(state, &text, "center", &[width.unwrap_or(80.into())])
}

fn indent(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [width, first, blank] = bind(arguments, ["width", "first", "blank"])?;
    let indentation = match given(&width).and_then(Value::as_str) {
        Some(indentation) => indentation.to_owned(),
        None => {
            let width = integer(&width)?.unwrap_or(4).max(0) as usize;
            pay(state, width)?;
            " ".repeat(width)
        }
    };
    let mut indented = String::new();
    // The added line end keeps one that the text ends with.
    let text = print::str(state, value)?.into_owned() + "\n";
    for (index, line) in strings::lines(&text, false).enumerate() {
        let is_indented = if index == 0 {
            flag(&first)
        } else {
            flag(&blank) || !line.is_empty()
        };
        if index > 0 {
            indented.push('\n');
        }
        if is_indented {
            check_room(state, indented.len() + indentation.len())?;
            indented.push_str(&indentation);
        }
        indented.push_str(line);
    }
    Ok(indented.into())
}

fn truncate(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let keywords = keywords(arguments, ["length", "killwords", "end", "leeway"])?;
    minijinja_contrib::filters::truncate(state, value, keywords)
}

fn wordcount(state: &mut State, value: &Value, _: &[Value]) -> Result<Value, Error> {
    let text = print::str(state, value)?;
    let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    Ok(words.filter(|word| !word.is_empty()).count().into())
}

/// Python's `%` on a string.
pub(super) fn format(state: &mut State, format: &Value, values: &[Value]) -> Result<Value, Error> {
    let mut arguments = vec![format.clone()];
    arguments.extend_from_slice(values);
    Value::from_function(builtin::format).call(state, &arguments)
}

fn join(state: &mut State, items: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [separator, attribute] = bind(arguments, ["d", "attribute"])?;
    let separator = separator.unwrap_or_default();
    let separator = print::str(state, &separator)?;
    let mut items = items.clone();
    if let Some(attribute) = given(&attribute) {
        let keywords: Kwargs = [("attribute", attribute.clone())].into_iter().collect();
        items = state.apply_filter("map", &[items, keywords.into()])?;
    }
    let mut joined = String::new();
    for (index, item) in items.try_iter()?.enumerate() {
        let item = print::str(state, &item)?;
        pay(state, 1)?;
        check_room(state, joined.len() + separator.len() + item.len())?;
        if index > 0 {
            joined.push_str(&separator);
        }
        joined.push_str(&item);
    }
    Ok(joined.into())
}

fn sort(state: &mut State, items: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let keywords = keywords(arguments, ["reverse", "case_sensitive", "attribute"])?;
    builtin::sort(state, items.clone(), keywords)
}

fn dictsort(state: &mut State, dict: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let len = dict.len().unwrap_or(0) as u64;
    state.consume_fuel(len * u64::from(len.max(2).ilog2()))?;
    builtin::dictsort(dict, keywords(arguments, ["case_sensitive", "by", "reverse"])?)
}

fn batch(state: &mut State, items: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [count, filler] = bind(arguments, ["linecount", "fill_with"])?;
    let count = count.ok_or_else(|| failure("batch needs a count"))?.try_into()?;
    builtin::batch(state, items.clone(), count, given(&filler).cloned())
}

fn random(state: &mut State, items: &Value, _: &[Value]) -> Result<Value, Error> {
    let items = builtin::list(state, items.clone())?;
    match items.len() {
        Some(len @ 1..) => items.get_item_by_index(fastrand::usize(..len)),
        _ => Ok(Value::UNDEFINED),
    }
}

/// Python reads a number with white space around it.
fn trimmed(value: &Value) -> Value {
    match value.as_str() {
        Some(text) => text.trim().into(),
        None => value.clone(),
    }
}

/// What is no number gives the default, which the engine grants only to strings.
fn int(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [default, base] = bind(arguments, ["default", "base"])?;
    let default = default.unwrap_or(0.into());
    let base = integer(&base)?.map(|base| base as u32);
    let no_keywords = keywords(&[], [])?;
    Ok(builtin::int(state, &trimmed(value), Some(default.clone()), base, no_keywords).unwrap_or(default))
}

fn float(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [default] = bind(arguments, ["default"])?;
    let default = default.unwrap_or(0.0.into());
    Ok(builtin::float(state, &trimmed(value), Some(default.clone()), keywords(&[], [])?).unwrap_or(default))
}

fn replace(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [Some(old), Some(new), count] = bind(arguments, ["old", "new", "count"])? else {
        return Err(failure("replace needs the old text and the new"));
    };
    let arguments = [
        string(state, &old, &[])?,
        string(state, &new, &[])?,
        count.unwrap_or_default(),
    ];
    strings::call(state, &print::str(state, value)?, "replace", &arguments)
}
