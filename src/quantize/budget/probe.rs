//! Measures how far rounding one tensor, and no other, moves the model's predictions.
//!
//! Each tensor gets a pass of its own, which branches off the original's at that tensor's layer. All passes go through the
//! layers side by side, so each layer is loaded once.

use crate::arch::layer_of;
use crate::common::error::Result;
use crate::common::progress::{Progress, Unit};
use crate::engine::{Layer, Pass, StreamedModel};
use crate::evaluate;
use crate::gguf::Metadata;
use crate::ops::{Pool, Rows};
use crate::source::{Source, Tensor};
use crate::tokenizer::Token;
use crate::write::Planned;

/// The corpus starts with prose, code and another language.
const TEXTS: usize = 3;
/// Of all passes together, which sets the time and the memory.
const ALL_TOKENS: usize = 1 << 16;
const TEXT_LEN: [usize; 2] = [32, 128];
/// Their logits are held at once.
const SCORED_TOGETHER: usize = 6;

/// `tensors`, with the one that `planned` stands for rounded as it says.
fn with_rounded<'a>(tensors: impl Iterator<Item = &'a Tensor>, planned: &Planned) -> Result<Vec<Tensor>> {
    let replace = |tensor: &Tensor| match tensor.name == planned.name {
        true => planned.in_memory(),
        false => Ok(tensor.clone()),
    };
    tensors.map(replace).collect()
}

fn layer_index(planned: &Planned) -> Option<usize> {
    layer_of(&planned.name).map(|(index, _)| index)
}

/// Takes `pass` from where `original` is, before layer `index`, through that layer with one tensor rounded.
fn branch(paged: &StreamedModel, index: usize, planned: &Planned, original: &mut Pass, pass: &mut Pass) -> Result<()> {
    if let Some(last) = index.checked_sub(1) {
        let parts = pass.progress_mut(last).into_iter().zip(original.progress_mut(last));
        parts.for_each(|(own, original)| own.copy_from_slice(original));
    }
    let tensors = with_rounded(paged.source.tensors_of(Some(index)), planned)?;
    let source = Source::new(&paged.source.path, Metadata::default(), tensors, Vec::new())?;
    pass.layer(
        &Layer::load_packed(&source, &paged.model.hyperparameters, index),
        &mut (),
    );
    pass.release_states(index);
    Ok(())
}

/// All but the first quarter of each text. Some tensors move the first few predictions a thousand times as much as any
/// later one, and in real use those few count for nothing.
fn scored_tokens(texts: &[Vec<Token>]) -> Vec<usize> {
    let mut start = 0;
    let of_text = |text: &Vec<Token>| {
        start += text.len();
        start - text.len() + text.len() / 4..start
    };
    texts.iter().flat_map(of_text).collect()
}

/// For each of `probed`, the mean KL divergence that its type alone causes, on the starts of some of `texts`.
pub(super) fn divergences(
    pool: &Pool,
    paged: &StreamedModel,
    probed: &[&Planned],
    texts: &[Vec<Token>],
    progress: &dyn Progress,
) -> Result<Vec<f64>> {
    let source = paged.source;
    let len = (ALL_TOKENS / TEXTS / probed.len().max(1)).clamp(TEXT_LEN[0], TEXT_LEN[1]);
    let texts = Vec::from_iter(
        texts
            .iter()
            .take(TEXTS)
            .map(|text| text[..len.min(text.len())].to_vec()),
    );

    // A tensor outside the layers needs a whole model of its own.
    let own_source = |planned: &&Planned| {
        let source = |tensors| Source::new(&source.path, source.metadata.clone(), tensors, Vec::new());
        let is_outside = layer_index(planned).is_none();
        is_outside
            .then(|| with_rounded(paged.source.tensors.iter(), planned).and_then(source))
            .transpose()
    };
    let own_sources = probed.iter().map(own_source).collect::<Result<Vec<_>>>()?;
    let own_models = own_sources
        .iter()
        .map(|source| source.as_ref().map(StreamedModel::new).transpose());
    let own_models = own_models.collect::<Result<Vec<_>>>()?;
    let models = Vec::from_iter(own_models.iter().map(|own| own.as_ref().unwrap_or(paged)));

    // The threads share out whole passes, which are too short to be split well.
    let alone = Pool::alone();
    let mut original_sessions = paged.sessions(&texts)?;
    let mut sessions = probed
        .iter()
        .map(|_| paged.sessions(&texts))
        .collect::<Result<Vec<_>>>()?;
    let mut original = paged.begin(&alone, &mut original_sessions, &texts);
    let passes = models
        .iter()
        .zip(&mut sessions)
        .map(|(model, sessions)| model.begin(&alone, sessions, &texts));
    let mut passes = Vec::from_iter(passes);
    source.release(None);

    let layers = paged.layer_count();
    let first_layer = |planned: &Planned| layer_index(planned).unwrap_or(0);
    let steps = probed
        .iter()
        .map(|planned| layers.saturating_sub(first_layer(planned)) as u64);
    progress.begin("Measuring tensors", steps.sum(), Unit::Steps);
    for index in 0..layers {
        let mut under_way = Vec::new();
        for (planned, pass) in probed.iter().zip(&mut passes) {
            if layer_index(planned) == Some(index) {
                branch(paged, index, planned, &mut original, pass)?;
                progress.step(1)?;
            } else if first_layer(planned) <= index {
                under_way.push(pass);
            }
        }
        let count = under_way.len();
        let layer = paged.packed_layer(index);
        pool.for_each(under_way.into_iter().chain([&mut original]), |pass| {
            pass.layer(&layer, &mut ());
            pass.release_states(index);
        });
        source.release(Some(index));
        progress.step(count as u64)?;
        progress.milestone(&format!("measured the tensors of layer {} of {layers}", index + 1));
    }
    progress.end();

    let scored = scored_tokens(&texts);
    let scored_states = |pass: Pass| pass.end(&mut ()).select(scored.iter().copied());
    let expected = scored_states(original);
    // Only the divergence is wanted, so any targets will do.
    let targets = vec![0; scored.len()];
    let mut results = models
        .iter()
        .zip(passes)
        .map(|(paged, pass)| (&paged.model, scored_states(pass)));
    let mut divergences = Vec::new();
    progress.begin("Scoring tensors", probed.len() as u64, Unit::Steps);
    while divergences.len() < probed.len() {
        let mut states: Vec<(_, Rows)> = vec![(&paged.model, expected.clone())];
        states.extend(results.by_ref().take(SCORED_TOGETHER));
        let mut scores = vec![Vec::new(); states.len()];
        evaluate::score_states(pool, &states, &targets, &mut scores)?;
        for scores in &scores[1..] {
            let total: f64 = scores.iter().map(|score| score.divergence).sum();
            divergences.push((total / scores.len() as f64).abs());
            progress.step(1)?;
        }
    }
    progress.end();
    source.release(None);
    Ok(divergences)
}
