//! Formats tables, quantities and values as text that is safe to show on a terminal.

use comfy_table::{CellAlignment, Table};
use ggmill::gguf::{TypeShare, Value};
use ggmill::text::{self, printable};

/// How many elements of an array a shortened value shows.
const SHOWN_ELEMENTS: usize = 5;
/// How many characters of a string a shortened value shows.
const SHOWN_CHARACTERS: usize = 72;

/// Lays out `rows` in columns with no borders. `alignment` has an `l` or an `r` for each column.
pub(super) fn table<Row: IntoIterator<Item = String>>(alignment: &str, rows: impl IntoIterator<Item = Row>) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    for row in rows {
        table.add_row(row.into_iter().map(|cell| printable(&cell)).collect::<Vec<_>>());
    }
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

/// Formats a ggmill command with these `words`, quoted so that it can be pasted into a shell.
pub(super) fn command(words: &[String]) -> String {
    let quoter = shlex::Quoter::new().allow_nul(true);
    let joined = quoter
        .join(words.iter().map(String::as_str))
        .expect("every character is allowed");
    printable(&format!("ggmill {joined}"))
}

/// Formats a number of weights in millions or billions, such as "134.5 M".
pub(super) fn quantity(count: u64) -> String {
    match count as f64 {
        count @ 1e9.. => format!("{:.2} B", count / 1e9),
        count @ 1e6.. => format!("{:.1} M", count / 1e6),
        count => count.to_string(),
    }
}

/// Formats a metadata value on one line. A long one is cut short, unless it is to be `whole`.
pub(super) fn describe(value: &Value, whole: bool) -> String {
    let Value::Array(array) = value else {
        let text = value.to_string();
        if whole || text.chars().count() <= SHOWN_CHARACTERS {
            return text;
        }
        return format!("{text:.SHOWN_CHARACTERS$}… ({} bytes)", text.len());
    };
    let shown = if whole { array.len() } else { SHOWN_ELEMENTS };
    let mut items = Vec::new();
    for item in array.iter().take(shown) {
        if item.as_text().is_some() {
            items.push(format!("\"{}\"", describe(&item, whole)));
        } else {
            items.push(item.to_string());
        }
    }
    if shown < array.len() {
        items.push("…".into());
    }
    format!("[{}]", items.join(", "))
}

/// Formats a tensor's sizes, such as "576 × 1536".
pub(super) fn shape(sizes: &[usize]) -> String {
    sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(" × ")
}

/// Formats an indented line for each tensor type, with its share of the model.
pub(super) fn type_table(shares: &[TypeShare]) -> String {
    let weights: f64 = shares.iter().map(|share| share.weights as f64).sum();
    let line = |share: &TypeShare| {
        let percent = 100.0 * share.weights as f64 / weights.max(1.0);
        row![
            "",
            share.name,
            text::count(share.tensors, "tensor"),
            text::size(share.bytes),
            format!("{percent:.1}% of weights")
        ]
    };
    let alignment = "llrrr";
    table(alignment, shares.iter().map(line))
}
