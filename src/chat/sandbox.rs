//! Runs a template, which is a program from an untrusted file, within bounds on its time, memory and stack.
//!
//! The engine's fuel pays for instructions and for the strings and lists that they make. It misses values that are cheap
//! to make and costly to use: a list that holds another many times, or a namespace that holds itself. So every
//! instruction that can make a container is followed by one that measures it.

use std::time::{Duration, Instant};

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{ValueKind, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use super::instrument;
use super::python::{self, failure};
use crate::common::text;

/// Real templates have at most a tenth of this.
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// Compiling an expression takes time that grows with the square of its length.
const MAX_TOKENS_IN_TAG: usize = 4000;
/// Enough for the deepest syntax that those two limits allow. Only what is used takes memory.
const STACK_BYTES: usize = 256 << 20;
/// Steps that one rendering may take; making 64 bytes is a step too. Real templates need a few hundred for each message.
const FUEL: u64 = 4_000_000;
/// For the measuring, which takes no fuel.
const MAX_TIME: Duration = Duration::from_secs(10);
/// Of one value, written out in full.
const MAX_VALUE_BYTES: usize = 64 << 20;
const MAX_DEPTH: usize = 128;

/// No template can spell these filters' names.
const MEASURE: &str = "-measure";
const MEASURE_MEMBER: &str = "-measure-member";

/// Checks a template's syntax and, given a context, renders it.
pub(super) fn run(source: &str, context: Option<Value>) -> Result<String, String> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(format!(
            "the chat template is longer than the limit of {}",
            text::size(MAX_SOURCE_BYTES as u64)
        ));
    }
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
        let work = thread.spawn_scoped(scope, || compile_and_run(source, context).map_err(describe));
        let work = work.map_err(|error| format!("cannot start a thread for the chat template: {error}"))?;
        work.join()
            .unwrap_or_else(|_| Err("the chat template crashes the template engine".into()))
    })
}

fn describe(error: Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => format!("the chat template does not finish within {FUEL} steps"),
        _ => format!("the chat template fails: {error}"),
    }
}

fn compile_and_run(source: &str, context: Option<Value>) -> Result<String, Error> {
    const NAME: &str = "chat";
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
    check_tags(source, syntax.clone())?;
    let source = &python::without_block_colons(source, syntax.clone());
    let mut generator = CodeGenerator::new(NAME, source);
    generator.compile_stmt(&machinery::parse(source, NAME, syntax)?);
    let (mut instructions, mut blocks) = generator.finish();
    let Some(context) = context else {
        return Ok(String::new());
    };
    for instructions in [&mut instructions].into_iter().chain(blocks.values_mut()) {
        python::replace_operators(instructions);
        add_measuring(instructions);
    }

    let deadline = Instant::now() + MAX_TIME;
    let mut environment = Environment::new();
    python::install(&mut environment);
    environment.set_fuel(Some(FUEL));
    // Its reports would print every variable, at no cost in fuel.
    environment.set_debug(false);
    environment.remove_global("debug");
    for (name, depth) in [(MEASURE, 0), (MEASURE_MEMBER, 1)] {
        let filter = move |value: ValueOrKwargs| {
            Measure {
                left: MAX_VALUE_BYTES,
                deadline,
            }
            .check(value.into_value(), depth)
        };
        environment.add_filter(name, filter);
    }
    let mut text = String::new();
    let mut output = machinery::make_string_output(&mut text);
    machinery::eval(
        &environment,
        &instructions,
        context,
        &blocks,
        &mut output,
        AutoEscape::None,
    )?;
    Ok(text)
}

fn check_tags(source: &str, syntax: SyntaxConfig) -> Result<(), Error> {
    let mut in_tag = 0;
    // The parser has the better message for a token that is wrong.
    for (token, _) in machinery::tokenize(source, false, syntax).map_while(Result::ok) {
        in_tag = if matches!(token, Token::VariableEnd | Token::BlockEnd) {
            0
        } else {
            in_tag + 1
        };
        if in_tag > MAX_TOKENS_IN_TAG {
            return Err(failure(format!(
                "one of its tags has more than {MAX_TOKENS_IN_TAG} words and signs"
            )));
        }
    }
    Ok(())
}

fn add_measuring(instructions: &mut Instructions) {
    use Instruction as I;
    let measure = |filter| I::ApplyFilter(filter, Some(1), !0);
    instrument::replace(instructions, |original, _| match original {
        I::LoadConst(value) if value.as_object().is_none() => None,
        I::CallFunction(name, _) if python::is_operator(name) => None,
        I::LoadConst(_) | I::BuildList(_) | I::BuildTuple(_) | I::BuildMap(_) | I::Add | I::Mul | I::Slice => {
            Some(vec![original.clone(), measure(MEASURE)])
        }
        I::ApplyFilter(..) | I::CallFunction(..) | I::CallMethod(..) | I::CallObject(_) => {
            Some(vec![original.clone(), measure(MEASURE)])
        }
        // The value lies under the namespace that it goes into.
        I::SetAttr(_) => Some(vec![I::Swap, measure(MEASURE_MEMBER), I::Swap, original.clone()]),
        _ => None,
    });
}

struct Measure {
    /// Bytes that the value may still have.
    left: usize,
    deadline: Instant,
}

impl Measure {
    fn check(mut self, value: Value, depth: usize) -> Result<Value, Error> {
        // The engine has already counted a string.
        if value.as_object().is_some() {
            self.visit(&value, depth)?;
        }
        Ok(value)
    }

    fn visit(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        // A slot, and the widest indentation.
        let bytes = 64 + 16 * depth + value.as_bytes().map_or(0, <[u8]>::len);
        self.left = self
            .left
            .checked_sub(bytes)
            .filter(|_| depth <= MAX_DEPTH)
            .ok_or_else(|| {
                let most = text::size(MAX_VALUE_BYTES as u64);
                failure(format!(
                    "it makes a value of more than {most}, or nested more than {MAX_DEPTH} deep"
                ))
            })?;
        let Some(object) = value.as_object() else { return Ok(()) };
        if Instant::now() > self.deadline {
            return Err(failure(format!("it needs more than {} seconds", MAX_TIME.as_secs())));
        }
        // These change, so a container that held one could grow after it was measured, or come to hold itself.
        if depth > 0 && (python::is_engine_object(value, "Namespace") || python::is_engine_object(value, "Loop")) {
            return Err(failure("it puts a namespace or a loop inside another value"));
        }
        if value.kind() == ValueKind::Map {
            let mut entries = object.try_iter_pairs().into_iter().flatten();
            entries.try_for_each(|(key, item)| self.visit(&key, depth + 1).and_then(|()| self.visit(&item, depth + 1)))
        } else {
            object
                .try_iter()
                .into_iter()
                .flatten()
                .try_for_each(|item| self.visit(&item, depth + 1))
        }
    }
}
