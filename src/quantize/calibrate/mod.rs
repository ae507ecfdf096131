//! Better rounding into the same standard blocks, with no data set.
//!
//! Each output is first written with plain rounding. Its matrices are then rewritten one after another, and the result
//! is compared with that starting point before the file gets its name.

mod beam;
mod cholesky;
mod drift;
mod estimate;
mod feedback;
mod fingerprint;
mod fit;
mod journal;
mod judge;
pub(super) mod options;
mod rescale;
mod rewriter;
mod search;
mod statistics;
mod text;
mod walk;
mod whole_blocks;

use std::path::Path;

use crate::arch::layer_of;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::evaluate::Estimate;
use crate::source::Source;
use crate::write::{OnGrid, Plan, StagedFiles};
use fit::is_improved;
pub(crate) use journal::Journal;
pub(super) use rescale::{balance, powers};
pub(crate) use rewriter::Counts;
pub(crate) use search::cost;

const EXACT_METHOD: &str = "ggmill exact grid";

#[derive(Debug)]
pub(crate) struct Settings {
    /// The least and the most, beside the user's own. Wider matrices need more.
    pub tokens: [usize; 2],
    /// How many ways to round a short row are kept.
    pub beams: usize,
    /// The user's own text.
    pub text: Option<String>,
    pub seed: u64,
    /// Leaves each channel's scale as it is, so that adapters for the original still apply.
    pub keep_channels: bool,
}

/// A file to be made. Its plan quantizes the source.
pub(crate) struct Output<'a> {
    pub plan: &'a mut Plan,
    pub path: &'a Path,
}

/// A whole file, which has not replaced any older one yet.
pub(crate) struct Finished {
    pub files: StagedFiles,
    /// Tensors that were kept on the grid that they lay on.
    pub on_grid: usize,
    /// Whether plain rounding would have changed any of those.
    pub grid_was_hidden: bool,
    /// `None` if those were all that the layers have.
    pub search: Option<Search>,
}

#[derive(Clone, Copy)]
pub(crate) struct Search {
    pub tokens: usize,
    pub counts: Counts,
    /// Mean KL divergence on samples that calibration did not use.
    pub plain: Estimate,
    pub calibrated: Estimate,
    pub held_out_tokens: usize,
}

impl Search {
    /// If not, the file has plain rounding.
    pub fn helped(&self) -> bool {
        self.calibrated.value < self.plain.value
    }
}

/// Whether calibration would keep weights exactly that plain rounding changes. Judged by a few tensors.
pub(crate) fn would_find_grid(plan: &Plan) -> bool {
    let rounded = Vec::from_iter(plan.tensors.iter().filter(|tensor| fit::grid_for(tensor).is_some()));
    rounded
        .iter()
        .rev()
        .step_by(rounded.len().div_ceil(4).max(1))
        .any(|tensor| tensor.on_grid() == OnGrid::Hidden)
}

/// Marks the tensors that lie on a grid. Returns whether plain rounding would change any.
fn keep_grids(plan: &mut Plan) -> bool {
    let mut is_hidden = false;
    for tensor in &mut plan.tensors {
        let found = tensor.on_grid();
        tensor.keeps_grid = found != OnGrid::No;
        is_hidden |= found == OnGrid::Hidden;
    }
    if is_hidden {
        plan.metadata.set("quantize.calibration.method", EXACT_METHOD);
    }
    is_hidden
}

fn needs_search(plan: &Plan) -> bool {
    let has_grids = plan.tensors.iter().any(|tensor| tensor.keeps_grid);
    plan.tensors
        .iter()
        .any(|tensor| is_improved(tensor) && (!has_grids || layer_of(&tensor.name).is_some()))
}

/// Writes all `outputs`. The journal should be discarded once they have their names.
pub(crate) fn stage(
    source: &Source,
    outputs: Vec<Output>,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<(Vec<Finished>, Option<Journal>)> {
    let mut tensors = outputs.iter().flat_map(|output| &output.plan.tensors);
    if tensors.clone().any(|tensor| tensor.ty.is_interleaved()) {
        let problem = "writes plain layouts; calibrate to Q4_0, then use `ggmill repack`";
        return Err(Error::invalid_options(diagnostic![Setting::Calibrate, " ", problem]));
    } else if !tensors.any(is_improved) {
        let problem = "has nothing to do: no tensor is rounded to a type that it improves";
        return Err(Error::invalid_options(diagnostic![Setting::Calibrate, " ", problem]));
    }
    let mut outputs = Vec::from_iter(outputs.into_iter().map(|output| (keep_grids(output.plan), output)));

    let searched = outputs.iter_mut().filter(|(_, output)| needs_search(output.plan));
    let mut searched = Vec::from_iter(searched.map(|(_, Output { plan, path })| Output { plan, path }));
    let (results, journal) = match searched.is_empty() {
        true => (Vec::new(), None),
        false => search::search(source, &mut searched, settings, progress)
            .map(|(results, journal)| (results, Some(journal)))?,
    };

    let mut results = results.into_iter();
    let finish = |(grid_was_hidden, Output { plan, path }): (bool, Output)| {
        let (files, search) = needs_search(plan).then(|| results.next()).flatten().unzip();
        let files = files
            .flatten()
            .map_or_else(|| plan.stage(path, "Rounding plainly", progress), Ok)?;
        let on_grid = plan.tensors.iter().filter(|tensor| tensor.keeps_grid).count();
        Ok(Finished {
            files,
            on_grid,
            grid_was_hidden,
            search,
        })
    };
    Ok((outputs.into_iter().map(finish).collect::<Result<_>>()?, journal))
}
