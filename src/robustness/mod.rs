//! What the commands do with an untrusted file, for the mutation tests and for the fuzz targets in `tools/fuzz`.
//!
//! Each function says whether the file was accepted. Either answer is right; a panic or a hang is not.

#[cfg(test)]
mod tests;

use std::path::Path;

use crate::engine::{Model, Session};
use crate::gguf::Gguf;
use crate::gguf::TensorType;
use crate::inspect::{Contents, FileDigests, Findings, InspectOptions, InspectReport, Statistics};
use crate::ops::Pool;
use crate::quantize::calibrate::Journal;
use crate::quantize::{FileType, Imatrix, Options, Recipe};
use crate::source::checkpoint::torch;
use crate::source::{self, Source, shards};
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
    InspectReport::new(&contents, None, &InspectOptions::default());
    let Some(source) = into_source(contents) else {
        return false;
    };
    let mut options = Options::new(FileType::Q4_K_M);
    options.allow_requantize = true;
    let options = options
        .for_recipes(&source)
        .map(|options| options.with_type(FileType::Q4_K_M));
    let quantized = options
        .and_then(|options| Recipe::new(&source, &options, &()))
        .map(|recipe| recipe.plan);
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
    let everything = InspectOptions {
        context: Some(0),
        array_values: true,
        ..InspectOptions::default()
    };
    let report = InspectReport::new(&contents, None, &everything);
    serde_json::to_writer(std::io::sink(), &report).expect("every report has a JSON form");
    let findings = Findings::in_headers(&contents, Some(Runtime::ArcLight));
    if contents.first().check_whole().is_ok() {
        FileDigests::new(&contents.path, contents.first(), true);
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
        model.logits(&pool, &model.forward(&pool, &mut session, tokens, tokens.len().min(1)));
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
    let tensors = torch::read(&bytes.to_vec().into(), &Path::new("file").into());
    tensors.is_ok_and(|tensors| tensors.iter().all(|tensor| Findings::in_weights(tensor).is_none()))
}

/// Applies an adapter to the model at `base`, and reads what it changes. It is a GGUF, or else PEFT's
/// configuration, a zero byte, and its safetensors.
pub fn adapter(base: &Path, bytes: &[u8]) -> bool {
    let folder = tempfile::tempdir().expect("there is room");
    let write = |name: &str, bytes: &[u8]| std::fs::write(folder.path().join(name), bytes).expect("there is room");
    let path = if bytes.starts_with(b"GGUF") {
        write("adapter.gguf", bytes);
        folder.path().join("adapter.gguf")
    } else {
        let names = ["adapter_config.json", "adapter_model.safetensors"];
        let files = names.into_iter().zip(bytes.splitn(2, |&byte| byte == 0));
        files.for_each(|(name, bytes)| write(name, bytes));
        folder.path().into()
    };
    let options = source::SourceOptions {
        adapters: vec![(path, 1.0)],
        ..Default::default()
    };
    Source::open_with(base, &options, &()).is_ok_and(|source| {
        let mut changed = source.tensors.iter().filter(|tensor| tensor.is_patched());
        changed.all(|tensor| Findings::in_weights(tensor).is_none())
    })
}

/// Reads a stopped calibration's records. The first byte says whether their digests are right.
pub fn journal(bytes: &[u8]) -> bool {
    let folder = tempfile::tempdir().expect("there is room");
    let has_digests = bytes.first().is_some_and(|first| first % 2 == 0);
    Journal::try_records(folder.path(), bytes, has_digests).unwrap_or(false)
}

/// Takes the thought and the tool calls out of a reply, in each syntax. The first byte says how it is cut into pieces.
#[cfg(feature = "server")]
pub fn reply(bytes: &[u8]) -> bool {
    use crate::chat::calls::{CallParser, Syntax, Tool};
    let Some((&len, text)) = bytes.split_first() else {
        return false;
    };
    let characters = Vec::from_iter(String::from_utf8_lossy(text).chars());
    let tool = Tool {
        name: "f".into(),
        parameters: serde_json::json!({"properties": {"s": {"type": ["string", "null"]}, "n": {"type": "number"}}}),
    };
    let mut calls = 0;
    for syntax in [Syntax::Json, Syntax::Tagged, Syntax::Llama3, Syntax::Gemma4] {
        let mut thoughts = crate::chat::thought::Splitter::after_text("");
        let mut finder = CallParser::new(syntax, [tool.clone()].into());
        for piece in characters.chunks(usize::from(len).max(1)) {
            calls += finder
                .push(&thoughts.push(&String::from_iter(piece)).answer, false)
                .1
                .len();
        }
        calls += finder.push(&thoughts.finish("").answer, true).1.len();
    }
    calls > 0
}
