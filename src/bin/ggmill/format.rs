//! Tables, quantities and values as text that is safe to show on a terminal.

use comfy_table::{CellAlignment, Table};
use ggmill::gguf::{TypeShare, Value};
use ggmill::text::{self, printable};

const SHOWN_ELEMENTS: usize = 5;
const SHOWN_CHARACTERS: usize = 72;

/// Columns with no borders. `alignment` has `l` or `r` for each.
pub(super) fn table<Row: IntoIterator<Item = String>>(alignment: &str, rows: impl IntoIterator<Item = Row>) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    table.add_rows(
        rows.into_iter()
            .map(|row| Vec::from_iter(row.into_iter().map(|cell| printable(&cell)))),
    );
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

/// A value on one line, cut short unless `whole`.
pub(super) fn describe(value: &Value, whole: bool) -> String {
    match value {
        Value::Array(array) => {
            let shown = if whole {
                array.len()
            } else {
                SHOWN_ELEMENTS.min(array.len())
            };
            let quoted = |item: Value| {
                if item.as_text().is_some() {
                    format!("\"{}\"", describe(&item, whole))
                } else {
                    item.to_string()
                }
            };
            let items = array
                .iter()
                .take(shown)
                .map(quoted)
                .chain((shown < array.len()).then(|| "…".into()));
            format!("[{}]", Vec::from_iter(items).join(", "))
        }
        _ => match value.to_string() {
            text if whole || text.chars().count() <= SHOWN_CHARACTERS => text,
            text => format!("{text:.SHOWN_CHARACTERS$}… ({} bytes)", text.len()),
        },
    }
}

pub(super) fn shape(sizes: &[usize]) -> String {
    sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(" × ")
}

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
    table("llrrr", shares.iter().map(line))
}
