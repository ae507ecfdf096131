//! Results go to standard output; progress, notes and questions go to standard error.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::path::Path;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};

use ggmill::text::printable;
use ggmill::{Diagnostic, Progress, Unit};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::failure::{Failure, Result};

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// Limits standard error to errors and questions from here on.
pub(super) fn be_quiet() {
    IS_QUIET.store(true, Ordering::Relaxed);
}

fn is_quiet() -> bool {
    IS_QUIET.load(Ordering::Relaxed)
}

/// Lets `write` write to standard output. Returns false if nobody reads that any more, which is no error.
pub(super) fn stream(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<bool> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Failure(format!("standard output: cannot write: {error}"))),
        Ok(()) => Ok(true),
    }
}

/// Writes `text` as it is. Returns false if nobody reads the output any more.
pub(super) fn write_stdout(text: impl AsRef<[u8]>) -> Result<bool> {
    stream(|out| out.write_all(text.as_ref()))
}

/// Writes a result and a line end.
pub(super) fn show(text: impl Display) -> Result<()> {
    write_stdout(format!("{text}\n")).map(drop)
}

/// Writes a report as indented JSON.
pub(super) fn show_json(report: &impl Serialize) -> Result<()> {
    stream(|out| {
        serde_json::to_writer_pretty(&mut *out, report)?;
        writeln!(out)
    })
    .map(drop)
}

/// Writes a report as one line of JSON, for a command that prints several.
pub(super) fn show_json_line(report: &impl Serialize) -> Result<()> {
    stream(|out| {
        serde_json::to_writer(&mut *out, report)?;
        writeln!(out)
    })
    .map(drop)
}

/// Writes a line to standard error.
pub(super) fn print_stderr(line: &str) {
    let _nowhere_to_report = writeln!(io::stderr(), "{line}");
}

/// Writes a line to standard error, unless the program is to be quiet.
pub(super) fn print_status(line: &str) {
    if !is_quiet() {
        print_stderr(&printable(line));
    }
}

/// Writes a `note:` line to standard error, unless the program is to be quiet.
pub(super) fn note(message: &str) {
    print_status(&format!("note: {message}"));
}

/// The flag that chooses between text and JSON for a command's result.
#[derive(Clone, Copy, clap::Args)]
pub(super) struct JsonFlag {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl JsonFlag {
    /// Shows either the text or the report as JSON.
    pub fn show(self, text: impl Display, report: &impl Serialize) -> Result<()> {
        if self.json { show_json(report) } else { show(text) }
    }

    /// Shows the result for one file. If the command has `several` files, each one's JSON is a single line.
    pub fn show_for_file(self, several: bool, text: impl Display, report: &impl Serialize) -> Result<()> {
        if self.json && several {
            show_json_line(report)
        } else {
            self.show(text, report)
        }
    }
}

/// Shows a job's progress as a bar if standard error is a terminal, and as a few lines if it is not.
#[derive(Default)]
pub(super) struct TerminalProgress(RwLock<Option<ProgressBar>>);

impl TerminalProgress {
    /// Makes `bar` the current progress bar, in place of any earlier one.
    fn replace(&self, bar: Option<ProgressBar>) {
        if let Ok(mut current) = self.0.write() {
            *current = bar;
        }
    }

    /// Returns the progress bar that is being shown, if any.
    fn current(&self) -> Option<ProgressBar> {
        self.0.read().ok()?.clone()
    }
}

impl Progress for TerminalProgress {
    fn begin(&self, stage: &str, total: u64, unit: Unit) {
        if is_quiet() {
            return;
        }
        let amount = if unit == Unit::Bytes {
            "{bytes}/{total_bytes}"
        } else {
            "{pos}/{len}"
        };
        let style = ProgressStyle::with_template(&format!("{{msg}} [{{bar:30}}] {amount}, {{eta}} left"))
            .expect("the template is valid");
        let bar = ProgressBar::new(total)
            .with_style(style.progress_chars("=> "))
            .with_message(printable(stage));
        let bar = bar.with_finish(ProgressFinish::AndClear);
        self.end();
        bar.tick();
        self.replace(Some(bar));
    }

    fn advance(&self, amount: u64) {
        if let Some(bar) = self.current() {
            bar.inc(amount);
        }
    }

    fn end(&self) {
        self.replace(None);
    }

    fn milestone(&self, message: &str) {
        if !io::stderr().is_terminal() {
            print_status(message);
        }
    }

    fn note(&self, message: &str) {
        let bar = self.current().unwrap_or_else(ProgressBar::hidden);
        bar.suspend(|| note(message));
    }

    fn advise(&self, message: &Diagnostic) {
        self.note(&message.with_flags());
    }

    /// Asks on the terminal. If there is none, the answer is no.
    fn may_replace(&self, path: &Path, holds: &str) -> bool {
        if !io::stdin().is_terminal() || !io::stderr().is_terminal() {
            return false;
        }
        print_stderr(&printable(&format!(
            "{} holds {holds}. Replace it? [y/N]",
            path.display()
        )));
        let mut answer = String::new();
        io::stdin().read_line(&mut answer).is_ok() && ["y", "yes"].contains(&&*answer.trim().to_lowercase())
    }
}
