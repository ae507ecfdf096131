//! What the commands do with an untrusted file, for the mutation tests and for the fuzz targets in `tools/fuzz`.
//!
//! Each function says whether the file was accepted. Either answer is right; a panic or a hang is not.

#[cfg(test)]
mod tests;

use crate::engine::{Model, Session};
use crate::gguf::Gguf;
use crate::gguf::TensorType;
use crate::inspect::{self, Contents, Digests, Findings, Statistics, Summary};
use crate::ops::Pool;
use crate::quantize::{FileType, Imatrix, Options, Recipe};
use crate::source::checkpoint::torch;
use crate::source::{Source, shards};
use crate::tokenizer::{Controls, Tokenizer};
use crate::write::compatibility::Runtime;
use crate::write::repack;

fn open(bytes: &[u8]) -> Option<Contents> {
    Some(Contents {
        path: "file".into(),
        shards: vec![Gguf::parse(bytes.to_vec().into()).ok()?],
        gaps: Vec::new(),
    })
}

fn into_source(mut contents: Contents) -> Option<Source> {
    shards::assemble(vec![(contents.path, contents.shards.pop()?.bytes)]).ok()
}

/// Reads a GGUF's header, sums it up, and plans a quantized and a repacked copy.
pub fn plan(bytes: &[u8]) -> bool {
    let Some(contents) = open(bytes) else { return false };
    Summary::new(&contents, None);
    let Some(source) = into_source(contents) else {
        return false;
    };
    let options = Options {
        allow_requantize: true,
        ..Options::new(FileType::Q4_K_M)
    };
    let quantized = Recipe::new(&source, &options, &()).map(|recipe| recipe.plan);
    let repacked = repack::plan(&source, TensorType::Q4_0_8_8).map(|(plan, _)| plan);
    [quantized, repacked]
        .iter()
        .flatten()
        .filter(|plan| plan.shards("copy".as_ref()).is_ok())
        .count()
        > 0
}

/// Does what `inspect`, `check` and `hash` do, which reads every key and every weight.
pub fn examine(bytes: &[u8]) -> bool {
    let Some(contents) = open(bytes) else { return false };
    inspect::to_json(&contents, &Summary::new(&contents, Some(0)), true, true, |_| true);
    let findings = Findings::in_headers(&contents, Some(Runtime::ArcLight));
    if contents.first().check_whole().is_ok() {
        Digests::of(contents.first(), true);
    }
    let Some(source) = into_source(contents) else {
        return false;
    };
    source
        .tensors
        .iter()
        .for_each(|tensor| drop((Findings::in_weights(tensor), Statistics::of(tensor))));
    findings.faults.is_empty()
}

fn into_model(bytes: &[u8]) -> Option<(Model, Source)> {
    let source = into_source(open(bytes)?)?;
    Some((Model::load(&source).ok()?, source))
}

/// Loads a GGUF as a model, and runs it on a prompt and one more token.
pub fn run(bytes: &[u8]) -> bool {
    let Some((model, source)) = into_model(bytes) else {
        return false;
    };
    let Ok(tokenizer) = Tokenizer::new(&source.metadata) else {
        return false;
    };
    let tokens = tokenizer.encode_from_start("the <|im_end|>é", Controls::AsTokens);
    let Ok(mut session) = Session::for_text(&model.hyperparameters, tokens.len() + 1) else {
        return false;
    };
    let pool = Pool::new(1);
    for tokens in [&tokens[..], &[0]] {
        model.logits(&pool, &model.read(&pool, &mut session, tokens, tokens.len().min(1)));
        tokens.iter().for_each(|&token| drop(tokenizer.piece(token)));
    }
    true
}

/// Reads an importance matrix of either form.
pub fn imatrix(bytes: &[u8]) -> bool {
    Imatrix::parse(bytes.to_vec().into()).is_ok()
}

/// Reads PyTorch's archive of tensors, in either form, and every weight in it.
pub fn archive(bytes: &[u8]) -> bool {
    let tensors = torch::read(&bytes.to_vec().into(), &std::path::Path::new("file").into());
    tensors.is_ok_and(|tensors| tensors.iter().all(|tensor| Findings::in_weights(tensor).is_none()))
}
