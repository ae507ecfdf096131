//! Takes the original and each quantized model through the layers side by side, and saves each layer that is done.

use std::rc::Rc;
use std::time::Instant;

use super::journal::Journal;
use super::rewriter::{Counts, Rewriter};
use crate::common::error::Result;
use crate::common::progress::{Progress, Unit};
use crate::common::text;
use crate::engine::{Observer, Pass, Role, Site, Step, StreamedModel};
use crate::ops::{Pool, Rows};
use crate::source::Tensor;
use crate::tokenizer::Token;

/// One of the files that are being made.
pub(super) struct Rung<'a> {
    /// The output as it stands, which always holds a whole model.
    pub model: &'a StreamedModel<'a>,
    pub rewriter: Rewriter<'a>,
}

struct Walk<'a, 'b> {
    original: &'b StreamedModel<'b>,
    rungs: &'b mut [Rung<'a>],
    original_pass: Pass<'b>,
    /// One for each rung.
    passes: Vec<Pass<'b>>,
}

/// Keeps what the original's matrices read of the residual in one step.
#[derive(Default)]
struct Recorder(Option<Rows>);

impl Observer for Recorder {
    fn see(&mut self, site: &Site, input: &mut Rows) {
        if let Role::ReadsResidual = site.role {
            self.0 = Some(input.clone());
        }
    }
}

/// Returns how many matrices of each rung were calibrated.
pub(super) fn run(
    pool: &Pool,
    original: &StreamedModel,
    rungs: &mut [Rung],
    sequences: &[Vec<Token>],
    journal: &mut Journal,
    progress: &dyn Progress,
) -> Result<Vec<Counts>> {
    // These come first, so that the layers can make up for their errors.
    for Rung { model, rewriter } in rungs.iter_mut() {
        rewriter.counts.matrices += rewriter.rewrite_tables(model.model.is_tied())?;
    }
    let mut original_sessions = original.sessions(sequences)?;
    let mut sessions = rungs
        .iter()
        .map(|rung| rung.model.sessions(sequences))
        .collect::<Result<Vec<_>>>()?;
    let passes = rungs
        .iter()
        .zip(&mut sessions)
        .map(|(rung, sessions)| rung.model.begin(pool, sessions, sequences));
    let passes = passes.collect();
    let original_pass = original.begin(pool, &mut original_sessions, sequences);
    let mut walk = Walk {
        original,
        rungs,
        original_pass,
        passes,
    };
    walk.release(None);

    let layers = original.layer_count();
    let first = journal.finished_layers();
    walk.restore(journal)?;
    let start = Instant::now();
    progress.begin("Calibrating layers", (layers - first) as u64, Unit::Steps);
    for index in first..layers {
        walk.layer(index)?;
        walk.save(index, journal)?;
        walk.release(Some(index));
        progress.step(1)?;
        let left = start
            .elapsed()
            .mul_f64((layers - index - 1) as f64 / (index + 1 - first) as f64);
        progress.milestone(&format!(
            "calibrated layer {} of {layers}; {} left",
            index + 1,
            text::duration(left)
        ));
    }
    progress.end();
    walk.finish()?;
    Ok(rungs.iter().map(|rung| rung.rewriter.counts).collect())
}

impl Walk<'_, '_> {
    fn layer(&mut self, index: usize) -> Result<()> {
        let original_layer = self.original.packed_layer(index);
        // Their matrices lie in the mapped outputs, so each shows its new bytes once it is rewritten.
        let layers = Vec::from_iter(self.rungs.iter().map(|rung| rung.model.layer(index)));
        for step in Step::ALL {
            let mut recorder = Recorder::default();
            self.original_pass.step(&original_layer, step, &mut recorder);
            self.original_pass.release_states(index);
            let inputs = std::iter::repeat_n(recorder.0.map(Rc::new), layers.len());
            let rungs = self.rungs.iter_mut().zip(&mut self.passes).zip(&layers);
            for (((rung, pass), layer), input) in rungs.zip(inputs) {
                let mut watch = rung.rewriter.watch(input, Some(self.original_pass.residual()));
                pass.step(layer, step, &mut watch);
                pass.release_states(index);
                watch.status?;
            }
        }
        Ok(())
    }

    /// Rewrites the output matrix.
    fn finish(self) -> Result<()> {
        let states = Rc::new(self.original_pass.end(&mut ()));
        for (rung, pass) in self.rungs.iter_mut().zip(self.passes) {
            let mut watch = rung.rewriter.watch(Some(Rc::clone(&states)), None);
            pass.end(&mut watch);
            watch.status?;
        }
        Ok(())
    }

    fn release(&self, layer: Option<usize>) {
        self.original.source.release(layer);
        self.rungs.iter().for_each(|rung| rung.model.source.release(layer));
    }

    /// All that the layers after `index` need of those before.
    fn state(&mut self, index: usize) -> Vec<&mut [u8]> {
        let counts = self
            .rungs
            .iter_mut()
            .map(|rung| bytemuck::bytes_of_mut(&mut rung.rewriter.counts));
        let passes = [&mut self.original_pass].into_iter().chain(&mut self.passes);
        counts.chain(passes.flat_map(|pass| pass.progress_mut(index))).collect()
    }

    fn save(&mut self, index: usize, journal: &mut Journal) -> Result<()> {
        let tensors = self
            .rungs
            .iter()
            .flat_map(|rung| rung.model.source.tensors_of(Some(index)));
        let tensors = Vec::from_iter(tensors.filter_map(Tensor::as_stored).cloned());
        let state = self.state(index);
        journal.save_layer(
            index,
            &Vec::from_iter(tensors.iter().map(|bytes| &**bytes)),
            &Vec::from_iter(state.iter().map(|part| &**part)),
        )
    }

    fn restore(&mut self, journal: &Journal) -> Result<()> {
        let Some(last) = journal.finished_layers().checked_sub(1) else {
            return Ok(());
        };
        for index in 0..=last {
            let mut saved = journal.tensors(index)?;
            for rung in self.rungs.iter() {
                for tensor in rung.model.source.tensors_of(Some(index)) {
                    rung.rewriter
                        .restore(&tensor.name, &saved.take(tensor.byte_len() as usize)?)?;
                }
            }
        }
        let mut saved = journal.state(last)?;
        self.state(last)
            .into_iter()
            .try_for_each(|part| saved.take(part.len()).map(|bytes| part.copy_from_slice(&bytes)))
    }
}
