//! Respells a command line before it is parsed: llama.cpp's flags, and a model or an output given in another command's way.

use std::ffi::OsString;
use std::iter::Peekable;
use std::vec::IntoIter;

use clap::error::ErrorKind;

use super::llama_flags::{Meaning, Takes, meaning};
use super::loading;

type Words = Peekable<IntoIter<OsString>>;

/// The command's own flag that is spelt `word`.
fn own_flag<'a>(command: &'a clap::Command, word: &str) -> Option<&'a clap::Arg> {
    command.get_arguments().find(|flag| {
        let aliases = flag.get_all_aliases().unwrap_or_default();
        let longs = flag
            .get_long()
            .into_iter()
            .chain(aliases)
            .map(|long| format!("--{long}"));
        let short = flag.get_short().map(|letter| format!("-{letter}"));
        longs.chain(short).any(|spelling| spelling == word)
    })
}

/// What follows a command's name.
struct Line<'a> {
    command: &'a mut clap::Command,
    /// With their values.
    flags: Vec<OsString>,
    positionals: Vec<OsString>,
    /// Given by flags that this command lacks.
    models: Vec<OsString>,
    outputs: Vec<OsString>,
    notes: Vec<String>,
    /// If not, the line goes to the parser as it came.
    is_changed: bool,
}

impl Line<'_> {
    fn take_flag(&mut self, word: OsString, rest: &mut Words) {
        let text = word.to_string_lossy().into_owned();
        let (flag, joined) = text
            .split_once('=')
            .map_or((&*text, None), |(flag, value)| (flag, Some(value)));
        let mut value = |command: &mut clap::Command| {
            let missing = format!("a value is required for '{flag}'");
            let given = joined.map(OsString::from).or_else(|| rest.next());
            given.unwrap_or_else(|| command.error(ErrorKind::InvalidValue, missing).exit())
        };
        let own = own_flag(self.command, flag);
        let is_foreign = own.is_none();
        let takes_value = own.is_some_and(|own| own.get_action().takes_values());
        match meaning(flag).filter(|_| is_foreign) {
            Some(meaning) => self.take_foreign(flag, meaning, joined, rest),
            None if is_foreign && ["-m", "--model"].contains(&flag) => self.models.push(value(self.command)),
            None if is_foreign && ["-o", "--output", "--outfile"].contains(&flag) && self.has_output() => {
                self.outputs.push(value(self.command))
            }
            None => {
                self.flags.push(word);
                self.flags.extend(rest.next_if(|_| takes_value && joined.is_none()));
                return;
            }
        }
        self.is_changed = true;
    }

    fn take_foreign(&mut self, flag: &str, meaning: Meaning, joined: Option<&str>, rest: &mut Words) {
        let reason = match meaning {
            Meaning::Same(name) if name == "model" || own_flag(self.command, &format!("--{name}")).is_some() => {
                let value = joined.map(|value| format!("={value}")).unwrap_or_default();
                return self.take_flag(format!("--{name}{value}").into(), rest);
            }
            Meaning::Idle(takes, reason) => {
                let is_its_value = |next: &OsString| match takes {
                    Takes::Nothing => false,
                    Takes::Value => true,
                    Takes::Switch => ["on", "off", "auto", "0", "1"].iter().any(|switch| next == switch),
                };
                rest.next_if(|next| joined.is_none() && is_its_value(next));
                return self.notes.push(format!("{flag} does not apply: {reason}"));
            }
            Meaning::Same(_) => "this command has no such setting",
            Meaning::Missing(reason) => reason,
        };
        let message = format!("llama.cpp's {flag} does not apply: {reason}");
        self.command.error(ErrorKind::UnknownArgument, message).exit()
    }

    /// Whether its second positional can be a file to write.
    fn has_output(&self) -> bool {
        let second = self.command.get_positionals().nth(1);
        second.is_some_and(|second| ["output", "prefix", "rest"].contains(&second.get_id().as_str()))
    }

    /// Moves the model and the output to where this command has them.
    fn settle(&mut self) {
        self.positionals.splice(..0, self.models.drain(..));
        if self.positionals.is_empty() && !self.outputs.is_empty() {
            let message = "there is an output, but no model to read";
            self.command.error(ErrorKind::MissingRequiredArgument, message).exit();
        }
        // Among the files to edit in place, an output would be taken for one more of them.
        if !self.outputs.is_empty() && self.flags.iter().any(|flag| flag == "--in-place") {
            self.command
                .error(ErrorKind::ArgumentConflict, "--in-place takes no output")
                .exit();
        }
        let after_model = self.positionals.len().min(1);
        self.positionals
            .splice(after_model..after_model, self.outputs.drain(..));

        let mut extra = self
            .positionals
            .split_off(self.command.get_positionals().count().min(self.positionals.len()));
        for letter in ["-m", "-o"] {
            let own = own_flag(self.command, letter).filter(|own| own.get_value_hint() == clap::ValueHint::AnyPath);
            let Some(long) = own.and_then(clap::Arg::get_long).map(|long| format!("--{long}")) else {
                continue;
            };
            let gives_it = |word: &OsString| {
                [letter, &long]
                    .iter()
                    .any(|flag| word.to_string_lossy().starts_with(flag))
            };
            if !extra.is_empty() && !self.flags.iter().any(gives_it) {
                self.flags.extend([long.into(), extra.remove(0)]);
                self.is_changed = true;
            }
        }
        self.positionals.extend(extra);
    }
}

/// Returns the arguments in this program's spelling, and a note on each flag that was dropped.
pub(super) fn respell(mut program: clap::Command, arguments: Vec<OsString>) -> (Vec<OsString>, Vec<String>) {
    let mut arguments = loading::join_scales(arguments);
    program.build();
    let is_flag = |word: &OsString| word.len() > 1 && word.as_encoded_bytes().starts_with(b"-");
    let name = (1..arguments.len()).find(|&index| !is_flag(&arguments[index]));
    let Some((name, command)) = name.and_then(|name| Some((name, program.find_subcommand_mut(&arguments[name])?)))
    else {
        return (arguments, Vec::new());
    };
    let mut line = Line {
        command,
        flags: Vec::new(),
        positionals: Vec::new(),
        models: Vec::new(),
        outputs: Vec::new(),
        notes: Vec::new(),
        is_changed: false,
    };
    let mut words = Vec::from(&arguments[name + 1..]).into_iter().peekable();
    while let Some(word) = words.next() {
        if word == "--" {
            line.positionals.extend(&mut words);
        } else if is_flag(&word) {
            line.take_flag(word, &mut words);
        } else {
            line.positionals.push(word);
        }
    }
    line.settle();
    if line.is_changed {
        arguments.truncate(name + 1);
        arguments.extend(line.flags.into_iter().chain(["--".into()]).chain(line.positionals));
    }
    (arguments, line.notes)
}
