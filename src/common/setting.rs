//! The options that messages name, as a cause or as a way out.

use std::fmt;

/// An option of a job. It displays as the library's name for it, and a caller can spell it in its own way with
/// [`Diagnostic::spelled`](crate::Diagnostic::spelled).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Setting {
    /// Accepts tensors that are quantized already.
    AllowRequantize,
    /// Accepts a model whose token ids differ from the original's.
    AllowTokenizerMismatch,
    /// Says that the weights beside an adapter hold its changes already.
    AlreadyMerged,
    /// The keys that a server asks for.
    ApiKey,
    /// Names the model that an adapter is for.
    BaseModel,
    /// The numbers of tokens in a benchmark.
    BenchTokens,
    /// Turns calibration on.
    Calibrate,
    /// How many tokens calibration uses.
    CalibrationTokens,
    /// How many chunks of a text are used.
    Chunks,
    /// The tokens in a context, or in a chunk of text.
    Context,
    /// Leaves out added tokens that have no row in the embedding.
    DropExtraTokens,
    /// Plans a job, and writes nothing.
    DryRun,
    /// The type of the token embedding.
    EmbeddingType,
    /// Keeps a file to what ArcLight loads.
    ForArcLight,
    /// Writes a file that is known to be bad.
    Force,
    /// The importance matrix to round with.
    Imatrix,
    /// Keeps calibration from rescaling channels.
    KeepChannels,
    /// Writes the same shards as the input has.
    KeepSplit,
    /// Copies the output matrix as it is.
    LeaveOutput,
    /// The adapters to apply to a model.
    Lora,
    /// The gate on the mean KL divergence.
    MaxKld,
    /// The gate on the ratio of perplexities.
    MaxPplRatio,
    /// Joins shards that seem to come from different files.
    MergeAnyway,
    /// The type of the output matrix.
    OutputType,
    /// Replaces a file that is not an earlier output of the same job.
    Overwrite,
    /// Undoes the interleaving of a repacked file.
    PlainLayout,
    /// Names the pre-tokenizer of a checkpoint whose own is not recognised.
    PreTokenizer,
    /// The layers to drop.
    PruneLayers,
    /// Gives every matrix the base type.
    Pure,
    /// Removes a metadata key. The key's name follows it in a message.
    RemoveKey,
    /// Quantizes a quantized model again, which converting never does.
    Requantize,
    /// The most tensor data in a shard.
    SplitMaxSize,
    /// Refuses to substitute another type where rows do not divide into blocks.
    Strict,
    /// The size that a file must meet.
    TargetSize,
    /// A rule that gives tensors a type. The rule follows it in a message.
    TensorType,
    /// Compares the result with its source.
    Validate,
}

impl Setting {
    /// The option as the `ggmill` program spells it, which is also how the JSON of a report names it.
    pub fn flag(self) -> &'static str {
        self.names().0
    }

    /// The program's name for the option, and the library's.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::AllowRequantize => ("--allow-requantize", "the option `allow_requantize`"),
            Self::AllowTokenizerMismatch => ("--allow-tokenizer-mismatch", "the option `allow_tokenizer_mismatch`"),
            Self::AlreadyMerged => ("--already-merged", "the option `already_merged`"),
            Self::ApiKey => ("--api-key", "the option `api_keys`"),
            Self::BaseModel => ("--base-model", "the option `base_model`"),
            Self::BenchTokens => (
                "-p, -n or -d",
                "the options `prompt_tokens`, `generated_tokens` or `depths`",
            ),
            Self::Calibrate => ("--calibrate", "calibration"),
            Self::CalibrationTokens => ("--calibration-tokens", "the number of tokens"),
            Self::Chunks => ("--chunks", "the option `chunks`"),
            Self::Context => ("-c", "the option `context`"),
            Self::DropExtraTokens => ("--drop-extra-tokens", "the option `drop_extra_tokens`"),
            Self::DryRun => ("--dry-run", "the option `dry_run`"),
            Self::EmbeddingType => ("--token-embedding-type", "the option `token_embedding_type`"),
            Self::ForArcLight => ("--runtime arclight", "ArcLight's limits"),
            Self::Force => ("--force", "the option `force`"),
            Self::Imatrix => ("--imatrix", "the option `imatrix`"),
            Self::KeepChannels => ("--keep-channels", "the option `keep_channels`"),
            Self::KeepSplit => ("--keep-split", "the option `keep_split`"),
            Self::LeaveOutput => ("--leave-output-tensor", "the option `leave_output_tensor`"),
            Self::Lora => ("--lora", "the option `adapters`"),
            Self::MaxKld => ("--max-kld", "the option `max_kld`"),
            Self::MaxPplRatio => ("--max-ppl-ratio", "the option `max_ppl_ratio`"),
            Self::MergeAnyway => ("`ggmill merge --force`", "`merge` with the option `force`"),
            Self::OutputType => ("--output-tensor-type", "the option `output_tensor_type`"),
            Self::Overwrite => ("--yes", "the option `overwrite`"),
            Self::PlainLayout => ("`ggmill repack --layout plain`", "repacking it to the plain layout"),
            Self::PreTokenizer => ("--pre-tokenizer", "the option `pre_tokenizer`"),
            Self::PruneLayers => ("--prune-layers", "the option `prune_layers`"),
            Self::Pure => ("--pure", "the option `pure`"),
            Self::RemoveKey => ("--remove", "a removal of"),
            Self::Requantize => (
                "`ggmill quantize --allow-requantize`",
                "`quantize` with the option `allow_requantize`",
            ),
            Self::SplitMaxSize => ("--split-max-size", "the option `split_max_size`"),
            Self::Strict => ("--strict", "the option `strict`"),
            Self::TargetSize => ("--target-size", "a target size"),
            Self::TensorType => ("--tensor-type", "the rule"),
            Self::Validate => ("--validate", "the option `validation`"),
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names().1)
    }
}
