//! Formats the text that `ggmill quantize` prints from its reports.

use ggmill::quantize::{Report, TypeList};
use ggmill::text::{printable, size};

use crate::format::{row, table};
use crate::written::{self, Summary};
use crate::{embed, validate};

/// Formats the outputs, any calibration cost and validation, and the side files, which are validation's tables and
/// plots.
pub(super) fn format_report(report: &Report, is_dry_run: bool) -> String {
    let mut parts = Vec::new();
    let last_with_projector = report.outputs.iter().rposition(|output| output.mmproj.is_some());
    for (index, output) in report.outputs.iter().enumerate() {
        let mut summary = Summary::of_output(output, is_dry_run);
        if Some(index) == last_with_projector {
            summary.add_projector(output, is_dry_run);
        }
        parts.push(summary.to_string());
    }
    if let Some(cost) = &report.calibration {
        parts.push(written::calibration_cost(cost));
    }
    if let Some(validation) = &report.validation {
        parts.push(format!("\n{}", validate::text(validation)));
    }
    if let Some(validation) = &report.embedding_validation {
        parts.push(format!("\n{}", embed::validation_text(validation)));
    }
    for file in &report.side_files {
        parts.push(printable(&format!("Wrote {}", file.path.display())));
    }
    parts.join("\n")
}

/// Formats a line for each type, smallest first.
pub(super) fn format_types(list: &TypeList) -> String {
    let mut rows = vec![row!["Type", "Size", "Bits", "Memory to run", ""]];
    for entry in &list.types {
        let mut remarks = Vec::new();
        if entry.needs_importance {
            remarks.push("needs --imatrix or --calibrate");
        }
        if entry.has_substitutions {
            remarks.push("larger types stand in where rows do not divide");
        }
        let bits = format!("{:.2}", entry.bits_per_weight);
        let memory = entry
            .memory
            .as_ref()
            .map_or(String::new(), |memory| size(memory.total_bytes));
        rows.push(row![
            entry.file_type,
            size(entry.bytes),
            bits,
            memory,
            remarks.join("; ")
        ]);
    }
    let alignment = "lrrrl";
    let mut text = table(alignment, rows);
    if let Some(memory) = list.types.first().and_then(|entry| entry.memory.as_ref()) {
        text += &format!(
            "\n\nMemory is for a full context of {} tokens; -c sets another.",
            memory.context
        );
    }
    text
}
