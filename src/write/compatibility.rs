//! What other runtimes can load, and how a file is made to suit ArcLight, which takes the least.

use crate::arch::Keys;
use crate::common::text;
use crate::gguf::TensorType as T;
use crate::gguf::{DEFAULT_ALIGNMENT, Metadata, alignment};

/// A program that runs GGUF files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Runtime {
    /// Today's llama.cpp.
    LlamaCpp,
    /// ArcLight 1.0, which loads only a few types and families.
    ArcLight,
}

/// Why a runtime will not load a file.
pub(crate) struct Objection {
    pub problem: String,
    pub remedy: Option<Remedy>,
}

#[derive(Clone, Copy)]
pub(crate) enum Remedy {
    /// Repack the file to the plain layout.
    PlainLayout,
    /// Quantize the original again, for ArcLight.
    Remake,
    /// Copy the file, for ArcLight.
    Copy,
}

impl Runtime {
    /// Why a file will not load, and perhaps a note. Its `tensors` are given as name, type and row length.
    pub(crate) fn objections(
        self,
        metadata: &Metadata,
        tensors: &[(&str, T, usize)],
        shards: usize,
    ) -> (Vec<Objection>, Option<&'static str>) {
        let mut objections = Vec::new();
        let mut object = |problem: String, remedy| objections.push(Objection { problem, remedy });
        if tensors.iter().any(|(_, ty, _)| ty.is_interleaved()) {
            let name = if self == Self::LlamaCpp {
                "llama.cpp"
            } else {
                "ArcLight"
            };
            object(
                format!("{name} does not open repacked files"),
                Some(Remedy::PlainLayout),
            );
        }
        if self == Self::LlamaCpp {
            return (objections, None);
        }
        let refused = tensors
            .iter()
            .filter(|&&(name, ty, row_len)| arclight_type(name, ty, row_len) != ty.plain());
        if let Some((first, ty, _)) = refused.clone().next() {
            let count = text::count(refused.count(), "tensor");
            let problem = format!("ArcLight does not load the types of {count}, such as {ty} for {first}");
            object(problem, Some(Remedy::Remake));
        }
        if shards > 1 || !arclight_reads_keys(metadata) {
            let problem = "ArcLight needs one file, aligned to 32, with its keys in a certain order";
            object(problem.into(), Some(Remedy::Copy));
        }
        let note = arclight_family(metadata).unwrap_or_else(|problem| {
            object(problem, None);
            None
        });
        (objections, note)
    }
}

fn arclight_reads_keys(metadata: &Metadata) -> bool {
    let place = |ending: &str| metadata.iter().position(|(key, _)| key.ends_with(ending));
    let stages: [&[&str]; 3] = [
        &[".block_count", ".embedding_length"],
        &[".head_count", ".head_count_kv"],
        &[".key_length", ".value_length"],
    ];
    let precede = |early: &[&str], late: &[&str]| {
        early.iter().all(|early| {
            late.iter()
                .all(|late| place(late).is_none_or(|late| place(early) < Some(late)))
        })
    };
    place("general.architecture") == Some(0)
        && alignment(metadata) == Ok(DEFAULT_ALIGNMENT)
        && stages.windows(2).all(|pair| precede(pair[0], pair[1]))
        && precede(&["ggml.tokens"], &["ggml.token_type"])
}

/// The type nearest to `ty` that ArcLight takes for this tensor. Its embeddings cannot be Q8_0.
pub(crate) fn arclight_type(name: &str, ty: T, row_len: usize) -> T {
    match ty {
        T::Q8_0 if name == "token_embd.weight" && T::Q6_K.fits(row_len) => T::Q6_K,
        T::Q8_0 if name == "token_embd.weight" => T::F16,
        T::F32 | T::F16 | T::Q4_0 | T::Q8_0 | T::Q6_K => ty,
        T::BF16 => T::F32,
        _ => T::Q4_0,
    }
}

/// Refuses a model that no choice of types could make work. May return something that the user should know.
pub(crate) fn arclight_family(metadata: &Metadata) -> Result<Option<&'static str>, String> {
    let keys = Keys::new(metadata)?;
    if let Some(scaling) = keys
        .optional::<String>("rope.scaling.type")?
        .filter(|scaling| scaling != "none")
    {
        let name = if scaling == "yarn" { "YaRN" } else { &scaling };
        return Err(format!(
            "ArcLight does not apply RoPE scaling, and this model has {name:.40} ({})",
            keys.full_name("rope.scaling.type")
        ));
    }
    match (
        &*keys.architecture,
        keys.optional::<f32>("rope.freq_base")?.unwrap_or(1e4),
    ) {
        ("qwen3", 1e6) => Ok(None),
        ("qwen3", base) => Err(format!(
            "ArcLight always uses a RoPE base of 1000000, but this model's is {base}"
        )),
        ("llama", _) => Ok(Some(
            "ArcLight 1.0 aborts on the llama architecture: it runs only qwen3, though its deployment guide also lists Llama 2 and MiniCPM5",
        )),
        (other, _) => Err(format!("ArcLight runs the qwen3 family, not {other}")),
    }
}

/// ArcLight reads keys in one pass, so those that others depend on must come first. It also assumes the usual alignment.
pub(crate) fn arclight_metadata(metadata: &Metadata) -> Result<Metadata, String> {
    let keys = Keys::new(metadata)?;
    let own = [
        "block_count",
        "embedding_length",
        "attention.head_count",
        "attention.head_count_kv",
    ]
    .map(|key| keys.full_name(key));
    let leading = Vec::from_iter(
        ["general.architecture"]
            .into_iter()
            .chain(own.iter().map(String::as_str))
            .chain(["tokenizer.ggml.tokens"]),
    );
    let mut entries = Vec::from_iter(metadata.iter());
    entries.sort_by_key(|(key, _)| {
        leading
            .iter()
            .position(|leading| leading == key)
            .unwrap_or(leading.len())
    });
    let mut ordered = Metadata::default();
    entries
        .into_iter()
        .for_each(|(key, value)| ordered.set(key, value.clone()));
    if alignment(metadata)? != DEFAULT_ALIGNMENT {
        ordered.remove("general.alignment");
    }
    Ok(ordered)
}
