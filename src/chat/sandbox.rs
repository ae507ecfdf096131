//! Compiles and renders a Jinja template with minijinja, within limits on its time, memory and stack.
//!
//! A chat template is a program from an untrusted file. `ChatTemplate` passes its source and variables in, and gets the
//! rendered text or an error message back.
//!
//! The main limit is minijinja's "fuel", a budget that is charged for each instruction and for the strings and lists
//! that instructions create. Fuel misses values that are cheap to create but costly to use, such as a list that holds
//! another many times, or a namespace that holds itself. So the bytecode is patched to follow every instruction that
//! can create a container with a check of that container's fully expanded size.

use std::time::{Duration, Instant};

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{ValueKind, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use super::bytecode::{self, NO_CACHE_SLOT};
use super::python::{self, template_error};
use crate::common::text;

/// The size limit for a template's source. Real templates reach at most a tenth of it.
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// The limit on lexer tokens in one `{{ }}` or `{% %}` tag. Compiling an expression takes time quadratic in its length.
const MAX_TOKENS_IN_TAG: usize = 4000;
/// The stack size of the rendering thread, which suffices for the deepest syntax that the two limits above allow.
/// Only the part that is used takes memory.
const STACK_BYTES: usize = 256 << 20;
/// The fuel for one rendering. An instruction costs one unit, and so does creating 64 bytes. Real templates need a few
/// hundred units for each message.
const FUEL: u64 = 4_000_000;
/// The time limit for one rendering. Only the size checks enforce it, because they consume no fuel.
const MAX_TIME: Duration = Duration::from_secs(10);
/// The size limit for one value, with each shared part counted as often as it occurs.
const MAX_VALUE_BYTES: usize = 64 << 20;
/// The limit on how deeply containers may be nested in one value.
const MAX_DEPTH: usize = 128;
/// Each element of a value counts as this many bytes, on top of its text.
const BYTES_PER_ELEMENT: usize = 64;
/// Each element also counts as this many bytes for each level of nesting, which is the widest indentation of `tojson`.
const BYTES_PER_INDENT: usize = 16;

/// The internal filter that checks a newly created value. The hyphen keeps a template from naming it.
const CHECK_VALUE_FILTER: &str = "-measure";
/// The internal filter that checks a value which is about to be stored in a namespace, and so is one level deep.
const CHECK_MEMBER_FILTER: &str = "-measure-member";

/// Compiles a template without running it.
pub(super) fn check_syntax(source: &str) -> Result<(), String> {
    // With `None` for its variables, the template is only compiled.
    run_on_own_thread(source, None)?;
    Ok(())
}

/// Compiles a template, and renders it with the variables in `context`.
pub(super) fn render(source: &str, context: Value) -> Result<String, String> {
    run_on_own_thread(source, Some(context))
}

/// Runs [`compile_and_render`] on a thread with a large stack, and turns its errors and panics into messages.
fn run_on_own_thread(source: &str, context: Option<Value>) -> Result<String, String> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(format!(
            "the chat template is longer than the limit of {}",
            text::size(MAX_SOURCE_BYTES as u64)
        ));
    }
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn_scoped(scope, || compile_and_render(source, context).map_err(error_message))
            .map_err(|error| format!("cannot start a thread for the chat template: {error}"))?;
        match thread.join() {
            Ok(result) => result,
            Err(_panic) => Err("the chat template crashes the template engine".into()),
        }
    })
}

fn error_message(error: Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => format!("the chat template does not finish within {FUEL} steps"),
        _ => format!("the chat template fails: {error}"),
    }
}

/// Compiles `source` and renders it with `context`. Without a context, it stops after compiling and returns no text.
fn compile_and_render(source: &str, context: Option<Value>) -> Result<String, Error> {
    /// Error messages give this as the template's file name.
    const TEMPLATE_NAME: &str = "chat";
    // transformers renders chat templates with these two white space options.
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
    check_tag_lengths(source, syntax.clone())?;
    let source = &python::without_block_colons(source, syntax.clone());
    let mut generator = CodeGenerator::new(TEMPLATE_NAME, source);
    generator.compile_stmt(&machinery::parse(source, TEMPLATE_NAME, syntax)?);
    let (mut instructions, mut blocks) = generator.finish();
    let Some(context) = context else {
        return Ok(String::new());
    };
    for instructions in std::iter::once(&mut instructions).chain(blocks.values_mut()) {
        python::replace_operators(instructions);
        insert_size_checks(instructions);
    }

    let environment = limited_environment();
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

/// Creates the environment for one rendering, with Python's filters, the fuel budget and the size-checking filters.
/// The time limit starts to run here.
fn limited_environment<'source>() -> Environment<'source> {
    let deadline = Instant::now() + MAX_TIME;
    let mut environment = Environment::new();
    python::install(&mut environment);
    environment.set_fuel(Some(FUEL));
    // minijinja's debug output would print every variable, at no cost in fuel.
    environment.set_debug(false);
    environment.remove_global("debug");
    for (name, depth) in [(CHECK_VALUE_FILTER, 0), (CHECK_MEMBER_FILTER, 1)] {
        environment.add_filter(name, move |value: ValueOrKwargs| {
            check_size(value.into_value(), depth, deadline)
        });
    }
    environment
}

/// Rejects a template in which any tag has more than [`MAX_TOKENS_IN_TAG`] tokens.
fn check_tag_lengths(source: &str, syntax: SyntaxConfig) -> Result<(), Error> {
    let mut tokens_in_tag = 0;
    // A lexer error only ends this loop, because the parser gives a better message for it.
    for (token, _) in machinery::tokenize(source, false, syntax).map_while(Result::ok) {
        if matches!(token, Token::VariableEnd | Token::BlockEnd) {
            tokens_in_tag = 0;
        } else {
            tokens_in_tag += 1;
        }
        if tokens_in_tag > MAX_TOKENS_IN_TAG {
            return Err(template_error(format!(
                "one of its tags has more than {MAX_TOKENS_IN_TAG} words and signs"
            )));
        }
    }
    Ok(())
}

/// Patches the bytecode so that every value which may be a new container passes through [`check_size`].
fn insert_size_checks(instructions: &mut Instructions) {
    use Instruction as I;
    let apply = |filter| I::ApplyFilter(filter, Some(1), NO_CACHE_SLOT);
    bytecode::replace_instructions(instructions, |original, _| match original {
        I::LoadConst(value) if value.as_object().is_none() => None,
        I::CallFunction(name, _) if python::is_operator(name) => None,
        I::LoadConst(_) | I::BuildList(_) | I::BuildTuple(_) | I::BuildMap(_) | I::Add | I::Mul | I::Slice => {
            Some(vec![original.clone(), apply(CHECK_VALUE_FILTER)])
        }
        I::ApplyFilter(..) | I::CallFunction(..) | I::CallMethod(..) | I::CallObject(_) => {
            Some(vec![original.clone(), apply(CHECK_VALUE_FILTER)])
        }
        // On the VM's stack, the value to be stored lies under the namespace, so the two are swapped for the check.
        I::SetAttr(_) => Some(vec![I::Swap, apply(CHECK_MEMBER_FILTER), I::Swap, original.clone()]),
        _ => None,
    });
}

/// Returns `value` unchanged if it is within the limits on size and nesting. `depth` is how deeply it is itself nested.
fn check_size(value: Value, depth: usize, deadline: Instant) -> Result<Value, Error> {
    // Only containers need the check, since minijinja has already charged fuel for a string.
    if value.as_object().is_some() {
        let mut budget = SizeBudget {
            remaining_bytes: MAX_VALUE_BYTES,
            deadline,
        };
        budget.charge(&value, depth)?;
    }
    Ok(value)
}

/// The bytes and the time that are left while [`check_size`] walks one value.
struct SizeBudget {
    remaining_bytes: usize,
    deadline: Instant,
}

impl SizeBudget {
    /// Subtracts the size of `value` and of everything inside it, and fails as soon as a limit is exceeded.
    fn charge(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let text_bytes = value.as_bytes().map_or(0, <[u8]>::len);
        let bytes = BYTES_PER_ELEMENT + BYTES_PER_INDENT * depth + text_bytes;
        if bytes > self.remaining_bytes || depth > MAX_DEPTH {
            let limit = text::size(MAX_VALUE_BYTES as u64);
            return Err(template_error(format!(
                "it makes a value of more than {limit}, or nested more than {MAX_DEPTH} deep"
            )));
        }
        self.remaining_bytes -= bytes;

        let Some(object) = value.as_object() else { return Ok(()) };
        if Instant::now() > self.deadline {
            return Err(template_error(format!(
                "it needs more than {} seconds",
                MAX_TIME.as_secs()
            )));
        }
        // Namespaces and loops are mutable, so a container that held one could grow after its check, or form a cycle.
        let is_nested = depth > 0;
        if is_nested && (python::is_minijinja_object(value, "Namespace") || python::is_minijinja_object(value, "Loop"))
        {
            return Err(template_error("it puts a namespace or a loop inside another value"));
        }
        if value.kind() == ValueKind::Map {
            let Some(entries) = object.try_iter_pairs() else {
                return Ok(());
            };
            for (key, item) in entries {
                self.charge(&key, depth + 1)?;
                self.charge(&item, depth + 1)?;
            }
        } else if let Some(items) = object.try_iter() {
            for item in items {
                self.charge(&item, depth + 1)?;
            }
        }
        Ok(())
    }
}
