//! Results to standard output; progress and notes to standard error.

use std::io::{ErrorKind, IsTerminal, Write};
use std::path::Path;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::format::printable;
use crate::common::error::{Doing, Result};
use crate::common::progress::{Progress, Unit};

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// From now on, standard error gets only errors and questions.
pub(super) fn be_quiet() {
    IS_QUIET.store(true, Ordering::Relaxed);
}

fn is_quiet() -> bool {
    IS_QUIET.load(Ordering::Relaxed)
}

/// Writes `text` as it is. Returns false if nobody reads the output any more, which is no error.
pub(super) fn emit(text: impl AsRef<[u8]>) -> Result<bool> {
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_ref()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).doing("write", Path::new("standard output")),
    }
}

/// Writes a result and a line end.
pub(super) fn show(text: impl std::fmt::Display) -> Result<()> {
    emit(format!("{text}\n")).map(drop)
}

pub(super) fn show_json(json: &serde_json::Value) -> Result<()> {
    show(format_args!("{json:#}"))
}

/// Writes a line to standard error.
pub(super) fn tell(line: &str) {
    let _nowhere_to_report = writeln!(std::io::stderr(), "{line}");
}

/// The same for a line that nobody needs.
pub(super) fn remark(line: &str) {
    if !is_quiet() {
        tell(&printable(line));
    }
}

pub(super) fn note(message: &str) {
    remark(&format!("note: {message}"));
}

/// The form of a command's result.
#[derive(Clone, Copy, clap::Args)]
pub(super) struct Form {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Form {
    pub fn show(self, text: impl std::fmt::Display, json: &serde_json::Value) -> Result<()> {
        if self.json { show_json(json) } else { show(text) }
    }

    /// For part of a result that is shown as it comes, and as JSON only once it is whole.
    pub fn show_text(self, text: impl std::fmt::Display) -> Result<()> {
        if self.json { Ok(()) } else { show(text) }
    }

    pub fn show_json(self, json: &serde_json::Value) -> Result<()> {
        if self.json { show_json(json) } else { Ok(()) }
    }
}

/// Shows a job's progress as a bar, if standard error is a terminal, and else as a few lines.
#[derive(Default)]
pub(super) struct Bars(RwLock<Option<ProgressBar>>);

impl Bars {
    fn replace(&self, bar: Option<ProgressBar>) {
        if let Ok(mut current) = self.0.write() {
            *current = bar;
        }
    }

    fn current(&self) -> Option<ProgressBar> {
        self.0.read().ok()?.clone()
    }
}

impl Progress for Bars {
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
        self.current().inspect(|bar| bar.inc(amount));
    }

    fn end(&self) {
        self.replace(None);
    }

    fn milestone(&self, message: &str) {
        if !std::io::stderr().is_terminal() {
            remark(message);
        }
    }

    fn note(&self, message: &str) {
        let bar = self.current().unwrap_or_else(ProgressBar::hidden);
        bar.suspend(|| note(message));
    }
}
