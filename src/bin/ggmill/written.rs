//! Builds the summaries of the files that a command wrote, or would write.

use std::time::Duration;

use ggmill::quantize::{CalibrationCost, CalibrationReport, DryRun, OutputReport, Substitution};
use ggmill::rewrite::LayoutReport;
use ggmill::text::{count, duration, printable, size};
use ggmill::{TensorType, Written};

use crate::format::{quantity, row, shape, table, type_table};
use crate::terminal;

/// What every message about a repacked file says.
pub(super) const REPACKED_NOTICE: &str = "repacked files open in ggmill, in ik_llama.cpp and in llama.cpp from before December \
    2024, but not in today's llama.cpp or in ArcLight; `ggmill repack INPUT OUTPUT --layout plain` undoes it";

/// Holds a line for each file, followed by indented details. It displays as that text.
pub(super) struct Summary(Vec<String>);

impl std::fmt::Display for Summary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.join("\n"))
    }
}

impl Summary {
    /// Starts a summary with a line for each file.
    pub fn of_files(written: &Written, is_dry_run: bool) -> Self {
        let verb = if is_dry_run { "Would write" } else { "Wrote" };
        let mut lines = Vec::new();
        for file in &written.files {
            let path = printable(&file.path.to_string_lossy());
            lines.push(format!("{verb} {path}: {} ({} bytes)", size(file.bytes), file.bytes));
        }
        Self(lines)
    }

    /// Appends an indented detail.
    pub fn add(&mut self, detail: impl AsRef<str>) {
        self.0.push(format!("  {}", printable(detail.as_ref())));
    }

    /// Summarizes one output of a conversion or a quantization.
    pub fn of_output(output: &OutputReport, is_dry_run: bool) -> Self {
        let mut summary = Self::of_files(&output.written, is_dry_run);
        if let Some(tensors) = output.adapted_tensors {
            summary.add(format!("An adapter for {}", count(tensors, "tensor")));
            return summary;
        }
        summary.add(format!(
            "{} weights at {:.2} bits per weight, from {:.2} in {}",
            quantity(output.parameters),
            output.bits_per_weight,
            output.source_bits_per_weight,
            size(output.source_bytes)
        ));
        summary.0.push(type_table(&output.types));
        for substitution in &output.substitutions {
            summary.add_substitution(substitution, output.parameters);
        }
        if !output.left_out.is_empty() {
            let parts = output
                .left_out
                .iter()
                .map(|left| format!("{} ({})", left.part, size(left.bytes)));
            let converted = if output.mmproj.is_some() {
                " and its projector"
            } else {
                ""
            };
            summary.add(format!(
                "Only the text model{converted}; left out: {}",
                parts.collect::<Vec<_>>().join(", ")
            ));
        }
        for left_out in &output.left_out {
            if let Some(problem) = &left_out.problem {
                summary.add(format!("Could not convert {}: {problem}", left_out.part));
            }
        }
        for text in &output.tokenizer_differences {
            summary.add(format!("Other token ids than the original's for {text}"));
        }
        for id in &output.lost_end_tokens {
            summary.add(format!("Unlike the original's, a reply does not end at token {id}"));
        }
        if let Some(layout) = &output.layout {
            summary.add_layout(layout);
        }
        if let Some(calibration) = &output.calibration {
            summary.add_calibration(calibration);
        }
        if let Some(dry_run) = &output.dry_run {
            summary.add_dry_run(dry_run);
        }
        summary
    }

    /// Adds the file of the projector that goes with `output`, if there is one.
    pub fn add_projector(&mut self, output: &OutputReport, is_dry_run: bool) {
        if let Some(projector) = &output.mmproj {
            self.0.extend(Self::of_files(&projector.written, is_dry_run).0);
            self.add(format!(
                "The projector: {} weights at {:.2} bits per weight; give it to llama.cpp as --mmproj",
                quantity(projector.parameters),
                projector.bits_per_weight
            ));
        }
    }

    /// Adds a detail on tensors that got another type than the one that was asked for.
    fn add_substitution(&mut self, substitution: &Substitution, all_weights: u64) {
        let Substitution {
            wanted,
            used,
            block_size,
            ..
        } = substitution;
        let tensors = match &substitution.tensors[..] {
            [only] => only.clone(),
            several => count(several.len(), "tensor"),
        };
        let percent = 100.0 * substitution.weights as f64 / all_weights.max(1) as f64;
        self.add(format!(
            "Substituted {used} for {wanted} in {tensors} ({percent:.1}% of weights): {block_size} does not divide the rows"
        ));
    }

    /// Adds the details of repacking.
    pub fn add_layout(&mut self, report: &LayoutReport) {
        let tensors = count(report.tensors, "tensor");
        if report.layout == TensorType::Q4_0 {
            return self.add(format!("Plain Q4_0: {tensors}"));
        }
        let mut left_plain = Vec::new();
        if report.plain_embeddings > 0 {
            left_plain.push(count(report.plain_embeddings, "embedding"));
        }
        if report.plain_matrices > 0 {
            left_plain.push(format!("{} whose rows do not divide", report.plain_matrices));
        }
        let mut line = format!("{}: {tensors}", report.layout);
        if !left_plain.is_empty() {
            line += &format!("; left plain: {}", left_plain.join(", "));
        }
        self.add(line);
        terminal::note(REPACKED_NOTICE);
    }

    /// Adds the details of calibration.
    fn add_calibration(&mut self, report: &CalibrationReport) {
        if report.kept_on_grid > 0 {
            let tensors = count(report.kept_on_grid, "tensor");
            self.add(format!(
                "Kept {tensors} exactly, on the grid that the weights already had"
            ));
        }
        let (Some(tokens), Some(plain), Some(calibrated)) = (report.tokens, report.kld_plain, report.kld_calibrated)
        else {
            if !report.helped {
                self.add("Calibration did not help, since plain rounding loses nothing that it could save");
            }
            return;
        };
        self.add(format!("Calibrated {} matrices on {tokens} tokens", report.matrices));
        for (matrices, reason) in [
            (report.matrices_with_few_tokens, "too few tokens reached them"),
            (report.matrices_without_factor, "their statistics would not factor"),
        ] {
            if matrices > 0 {
                self.add(format!(
                    "{matrices} of them got only weighted rounding, because {reason}"
                ));
            }
        }
        self.add(format!(
            "Mean KL divergence on {} other sampled tokens: {calibrated:.5} calibrated, {plain:.5} with plain rounding",
            report.held_out_tokens
        ));
        if !report.helped {
            self.add("Calibration did not help, so the file has plain rounding; more --calibration-tokens may");
        }
    }

    /// Puts each tensor's type before the summary, with the rule that chose it, and the memory to run the file after it.
    fn add_dry_run(&mut self, dry_run: &DryRun) {
        let mut rows = vec![row!["Tensor", "Shape", "From", "To", "Bytes", "Rule"]];
        for tensor in &dry_run.tensors {
            let mut rule = tensor.rule.with_flags();
            if let Some(wanted) = tensor.instead_of {
                rule += &format!("; rows do not divide into {wanted} blocks");
            }
            if tensor.has_importance {
                rule += "; with imatrix";
            }
            let shape = shape(&tensor.shape);
            rows.push(row![
                tensor.name,
                shape,
                tensor.source_type,
                tensor.tensor_type,
                tensor.bytes,
                rule
            ]);
        }
        let alignment = "lrllrl";
        self.0.insert(0, table(alignment, rows) + "\n");
        if let Some(memory) = &dry_run.memory {
            self.add(format!(
                "Runs in {} at a context of {}: {} of weights, {} of cache, {} of buffers",
                size(memory.total_bytes),
                memory.context,
                size(memory.weights_bytes),
                size(memory.kv_cache_bytes),
                size(memory.buffer_bytes)
            ));
        }
    }
}

/// Formats the estimate of calibration's time and memory.
pub(super) fn calibration_cost(cost: &CalibrationCost) -> String {
    format!(
        "Calibrating on {} tokens would take roughly {} and {} of memory here",
        cost.tokens,
        duration(Duration::from_secs(cost.seconds)),
        size(cost.memory_bytes)
    )
}
