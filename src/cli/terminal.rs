//! Results to standard output; progress and notes to standard error.

use std::io::{ErrorKind, Write};
use std::path::Path;
use std::sync::RwLock;

use comfy_table::{CellAlignment, Table};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::error::{Doing, Result};
use crate::progress::{Progress, Unit};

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

/// Text from a file, with whatever could steer a terminal escaped.
pub(super) fn printable(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if steers(c) { c.escape_debug().to_string() } else { c.to_string() }).collect()
}

/// Columns with no borders. `alignment` has `l` or `r` for each.
pub(super) fn table<Row: IntoIterator<Item = String>>(alignment: &str, rows: impl IntoIterator<Item = Row>) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    table.add_rows(rows.into_iter().map(|row| Vec::from_iter(row.into_iter().map(|cell| printable(&cell)))));
    for (column, side) in table.column_iter_mut().zip(alignment.chars()) {
        column.set_padding((0, 2)).set_cell_alignment(if side == 'r' {
            CellAlignment::Right
        } else {
            CellAlignment::Left
        });
    }
    table.trim_fmt()
}

/// A row of a [`table`], from anything that displays.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(super) use row;

/// Such as "134.5 M".
pub(super) fn quantity(count: u64) -> String {
    match count as f64 {
        count @ 1e9.. => format!("{:.2} B", count / 1e9),
        count @ 1e6.. => format!("{:.1} M", count / 1e6),
        count => count.to_string(),
    }
}

/// Shows a job's progress as a bar, if standard error is a terminal.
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
        let amount = if unit == Unit::Bytes { "{bytes}/{total_bytes}" } else { "{pos}/{len}" };
        let style = ProgressStyle::with_template(&format!("{{msg}} [{{bar:30}}] {amount}, {{eta}} left"))
            .expect("the template is valid");
        let bar = ProgressBar::new(total).with_style(style.progress_chars("=> ")).with_message(printable(stage));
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

    fn note(&self, message: &str) {
        let bar = self.current().unwrap_or_else(ProgressBar::hidden);
        bar.suspend(|| tell(&format!("note: {}", printable(message))));
    }
}
