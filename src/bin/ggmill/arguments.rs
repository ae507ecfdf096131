//! Rewrites a command line before clap parses it, so that habits from llama.cpp work here.
//!
//! llama.cpp's flags are translated, dropped with a note, or refused with a reason; `llama_flags.rs` has the table. A
//! model or an output may also be given by `-m` and `-o` where the command takes it by position, and the other way
//! round.

use std::ffi::OsString;
use std::iter::Peekable;
use std::vec::IntoIter;

use clap::error::ErrorKind;

use crate::llama_flags::{Translation, ValueKind, translate};
use crate::loading;

/// The words of the command line that have not been looked at yet.
type Words = Peekable<IntoIter<OsString>>;

/// Returns the flag of `command` that is spelled `word`, such as `-m` or `--model`.
fn find_flag<'a>(command: &'a clap::Command, word: &str) -> Option<&'a clap::Arg> {
    command.get_arguments().find(|flag| match word.strip_prefix("--") {
        Some(long) => flag.get_long() == Some(long) || flag.get_all_aliases().unwrap_or_default().contains(&long),
        None => flag.get_short().is_some_and(|letter| word == format!("-{letter}")),
    })
}

/// Tells whether `word` is a flag, and not a positional argument.
fn is_flag(word: &OsString) -> bool {
    // A lone `-` is a file name, which stands for standard input.
    word.len() > 1 && word.as_encoded_bytes().starts_with(b"-")
}

/// Holds the words after a command's name, sorted by their kind.
struct CommandLine<'a> {
    command: &'a mut clap::Command,
    /// The flags that go on to clap, each followed by its value.
    flags: Vec<OsString>,
    positionals: Vec<OsString>,
    /// The values of `-m`, in a command that takes its model by position.
    models: Vec<OsString>,
    /// The values of `-o`, in a command that takes its output by position.
    outputs: Vec<OsString>,
    /// A note for each flag that was dropped.
    notes: Vec<String>,
    /// Whether anything was rewritten. If not, clap gets the line as it was typed, so that its errors quote that.
    is_changed: bool,
}

impl CommandLine<'_> {
    /// Returns the value of `flag`, which is `joined` to it by `=` or else is the next word.
    fn take_value(&mut self, flag: &str, joined: Option<&str>, rest: &mut Words) -> OsString {
        if let Some(value) = joined {
            return value.into();
        }
        let missing = format!("a value is required for '{flag}'");
        rest.next()
            .unwrap_or_else(|| self.command.error(ErrorKind::InvalidValue, missing).exit())
    }

    /// Records the flag `word`, and takes any value of it from `rest`.
    fn take_flag(&mut self, word: OsString, rest: &mut Words) {
        let text = word.to_string_lossy().into_owned();
        let (flag, joined) = match text.split_once('=') {
            Some((flag, value)) => (flag, Some(value)),
            None => (text.as_str(), None),
        };
        if let Some(own) = find_flag(self.command, flag) {
            self.flags.push(word);
            if own.get_action().takes_values() && joined.is_none() {
                self.flags.extend(rest.next());
            }
            return;
        }
        if let Some(translation) = translate(flag) {
            self.take_llama_flag(flag, translation, joined, rest);
        } else if ["-m", "--model"].contains(&flag) {
            let model = self.take_value(flag, joined, rest);
            self.models.push(model);
        } else if ["-o", "--output", "--outfile"].contains(&flag) && self.has_positional_output() {
            let output = self.take_value(flag, joined, rest);
            self.outputs.push(output);
        } else {
            // It may be several short flags in one word. If not, clap will refuse it.
            self.flags.push(word);
            return;
        }
        self.is_changed = true;
    }

    /// Translates, drops or refuses a flag that only llama.cpp has.
    fn take_llama_flag(&mut self, flag: &str, translation: Translation, joined: Option<&str>, rest: &mut Words) {
        let reason = match translation {
            Translation::Alias(name) if name == "model" || find_flag(self.command, &format!("--{name}")).is_some() => {
                let word = match joined {
                    Some(value) => format!("--{name}={value}"),
                    None => format!("--{name}"),
                };
                return self.take_flag(word.into(), rest);
            }
            Translation::Ignored(value_kind, reason) => {
                if joined.is_none() {
                    rest.next_if(|next| match value_kind {
                        ValueKind::Absent => false,
                        ValueKind::Required => true,
                        ValueKind::OptionalSwitch => ["on", "off", "auto", "0", "1"].iter().any(|word| next == word),
                    });
                }
                return self.notes.push(format!("{flag} does not apply: {reason}"));
            }
            Translation::Alias(_) => "this command has no such setting",
            Translation::Refused(reason) => reason,
        };
        let message = format!("llama.cpp's {flag} does not apply: {reason}");
        self.command.error(ErrorKind::UnknownArgument, message).exit()
    }

    /// Tells whether the command's second positional argument can be a file to write.
    fn has_positional_output(&self) -> bool {
        let second = self.command.get_positionals().nth(1);
        second.is_some_and(|second| ["output", "prefix", "rest"].contains(&second.get_id().as_str()))
    }

    /// Makes the values of `-m` and `-o` the first positional arguments, in a command that lacks those flags.
    fn move_flags_to_positionals(&mut self) {
        self.positionals.splice(..0, self.models.drain(..));
        if self.outputs.is_empty() {
            return;
        }
        if self.positionals.is_empty() {
            let message = "there is an output, but no model to read";
            self.command.error(ErrorKind::MissingRequiredArgument, message).exit();
        }
        // Among the files to edit in place, an output would be taken for one more of them.
        if self.flags.iter().any(|flag| flag == "--in-place") {
            let message = "--in-place takes no output";
            self.command.error(ErrorKind::ArgumentConflict, message).exit();
        }
        self.positionals.splice(1..1, self.outputs.drain(..));
    }

    /// Makes surplus positional arguments the values of `-m` and then `-o`, where those take a path and were not given.
    fn move_positionals_to_flags(&mut self) {
        let expected = self.command.get_positionals().count();
        for short in ["-m", "-o"] {
            let Some(flag) = find_flag(self.command, short) else {
                continue;
            };
            let (Some(long), clap::ValueHint::AnyPath) = (flag.get_long(), flag.get_value_hint()) else {
                continue;
            };
            let long = format!("--{long}");
            let mut words = self.flags.iter().map(|word| word.to_string_lossy());
            let is_given = words.any(|word| word.starts_with(short) || word.starts_with(&long));
            if self.positionals.len() > expected && !is_given {
                self.flags.extend([long.into(), self.positionals.remove(expected)]);
                self.is_changed = true;
            }
        }
    }
}

/// Returns the arguments as this program spells them, and a note on each flag that was dropped.
pub(super) fn normalize(mut program: clap::Command, arguments: Vec<OsString>) -> (Vec<OsString>, Vec<String>) {
    let mut arguments = loading::join_scales(arguments);
    program.build();
    let Some(name_index) = (1..arguments.len()).find(|&index| !is_flag(&arguments[index])) else {
        return (arguments, Vec::new());
    };
    let Some(command) = program.find_subcommand_mut(&arguments[name_index]) else {
        return (arguments, Vec::new());
    };
    let mut line = CommandLine {
        command,
        flags: Vec::new(),
        positionals: Vec::new(),
        models: Vec::new(),
        outputs: Vec::new(),
        notes: Vec::new(),
        is_changed: false,
    };
    let mut words = Vec::from(&arguments[name_index + 1..]).into_iter().peekable();
    while let Some(word) = words.next() {
        if word == "--" {
            line.positionals.extend(&mut words);
        } else if is_flag(&word) {
            line.take_flag(word, &mut words);
        } else {
            line.positionals.push(word);
        }
    }
    line.move_flags_to_positionals();
    line.move_positionals_to_flags();
    if line.is_changed {
        arguments.truncate(name_index + 1);
        arguments.extend(line.flags);
        arguments.push("--".into());
        arguments.extend(line.positionals);
    }
    (arguments, line.notes)
}
