//! Formats how a model's replies differ from the base's, for `validate --replies`.

use std::path::Path;

use ggmill::evaluate::{DifferingReply, Replies};
use ggmill::text::{count, printable};

use crate::format::{row, table};

/// The characters in one line of either column.
const COLUMN_WIDTH: usize = 56;
/// The lines that are shown of each reply.
const SHOWN_LINES: usize = 3;
/// The characters that are shown before the point where two replies part.
const LEAD_IN: usize = 24;

/// Wraps `text` into lines for one column, from its character number `start` on. An ellipsis marks what is left out.
fn excerpt(text: &str, start: usize) -> Vec<String> {
    let shown: String = text.chars().skip(start).collect();
    let ellipsis = if start > 0 { "…" } else { "" };
    let characters: Vec<char> = format!("{ellipsis}{}", printable(&shown)).chars().collect();
    let mut rest = characters.as_slice();
    let mut lines: Vec<String> = Vec::new();
    while !rest.is_empty() && lines.len() < SHOWN_LINES {
        let mut len = rest.len();
        if len > COLUMN_WIDTH {
            let last_space = rest[..COLUMN_WIDTH].iter().rposition(|&c| c == ' ');
            len = last_space.map_or(COLUMN_WIDTH, |index| index + 1);
        }
        lines.push(rest[..len].iter().collect());
        rest = &rest[len..];
    }
    if !rest.is_empty() {
        lines[SHOWN_LINES - 1].push('…');
    }
    lines
}

/// Shows the base's reply and the model's side by side, from shortly before they part.
fn side_by_side(model: &Path, difference: &DifferingReply) -> String {
    let pairs = difference.base.chars().zip(difference.reply.chars());
    let start = pairs.take_while(|(a, b)| a == b).count().saturating_sub(LEAD_IN);
    let (left, right) = (excerpt(&difference.base, start), excerpt(&difference.reply, start));
    let remark = if difference.broken { " (no longer valid)" } else { "" };
    let mut rows = vec![row!["", "The base", "|", format!("{}{remark}", model.display())]];
    for index in 0..left.len().max(right.len()) {
        let line = |lines: &[String]| lines.get(index).cloned().unwrap_or_default();
        rows.push(row!["", line(&left), "|", line(&right)]);
    }
    let prompt = excerpt(&difference.prompt, 0).concat();
    let alignment = "llll";
    format!("Prompt: {prompt}\n{}", table(alignment, rows))
}

/// Sums up the `replies` of `model`, and shows the worst of them.
pub(super) fn text(model: &Path, replies: &Replies) -> String {
    let mut summary = format!(
        "{}: {} of {} replies are the base's",
        model.display(),
        replies.same,
        replies.total
    );
    let mut partings: Vec<usize> = replies.parted_after.iter().flatten().copied().collect();
    partings.sort_unstable();
    match partings[..] {
        [] => {}
        [only] => summary += &format!("; the other parts from it after {}", count(only, "token")),
        [first, .., last] => {
            let median = partings[partings.len() / 2];
            summary += &format!("; the others part from it after {first} to {last} tokens (median {median})");
        }
    }
    for (tally, kind) in [(replies.tool_calls, "tool calls"), (replies.json, "JSON answers")] {
        if tally.in_base > 0 {
            summary += &format!("; {} of {} {kind} are still valid", tally.still_valid, tally.in_base);
        }
    }
    let mut parts = vec![printable(&summary) + "."];
    for difference in &replies.worst {
        parts.push(side_by_side(model, difference));
    }
    parts.join("\n")
}
