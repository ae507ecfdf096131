//! The settings that messages point to as a way out. The library names them in words; the program spells their flags.

use std::fmt;
use std::sync::{PoisonError, RwLock};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Setting {
    AllowRequantize,
    AllowTokenizerMismatch,
    AlreadyMerged,
    BaseModel,
    Calibrate,
    CalibrationTokens,
    Context,
    DropExtraTokens,
    EmbeddingType,
    ForArcLight,
    Force,
    Imatrix,
    KeepChannels,
    LeaveOutput,
    Lora,
    MaxKld,
    MaxPplRatio,
    MaxQueue,
    MaxWait,
    MergeAnyway,
    Origins,
    OutputType,
    Overwrite,
    PlainLayout,
    PreTokenizer,
    Pure,
    RemoveKey,
    Requantize,
    Strict,
    TemplateFile,
    TensorType,
    Chunks,
    DryRun,
    KeepSplit,
    PruneLayers,
    SplitMaxSize,
    TargetSize,
    Validate,
}

static SPELLING: RwLock<fn(Setting) -> &'static str> = RwLock::new(Setting::in_words);

impl Setting {
    /// Makes all later messages of this process name settings as `spelling` does.
    pub fn spell_as(spelling: fn(Self) -> &'static str) {
        *SPELLING.write().unwrap_or_else(PoisonError::into_inner) = spelling;
    }

    /// The flag of the program that sets this.
    pub fn flag(self) -> &'static str {
        crate::cli::spelling::flag(self)
    }

    fn in_words(self) -> &'static str {
        match self {
            Self::AllowRequantize => "the option `allow_requantize`",
            Self::AllowTokenizerMismatch => "the option `allow_tokenizer_mismatch`",
            Self::AlreadyMerged => "the program's option for merged weights",
            Self::BaseModel => "`base_model_name_or_path`",
            Self::Calibrate => "calibration",
            Self::CalibrationTokens => "the number of tokens",
            Self::Context => "the option `context`",
            Self::DropExtraTokens => "the program's `convert` command",
            Self::EmbeddingType => "the embedding's type",
            Self::ForArcLight => "ArcLight's limits",
            Self::Force => "the option `force`",
            Self::Imatrix => "the program's option for an importance matrix",
            Self::KeepChannels => "its channels kept",
            Self::LeaveOutput => "leaving the output matrix",
            Self::Lora => "the program's option for adapters",
            Self::MaxKld => "the option `max_kld`",
            Self::MaxPplRatio => "the option `max_ppl_ratio`",
            Self::MaxQueue => "the length of the queue",
            Self::MaxWait => "the longest wait",
            Self::MergeAnyway => "the program's `merge` command",
            Self::Origins => "the origins that are allowed",
            Self::OutputType => "the output matrix's type",
            Self::Overwrite => "the option `overwrite`",
            Self::PlainLayout => "repacking it to the plain layout",
            Self::PreTokenizer => "the program's `convert` command",
            Self::Pure => "the option `pure`",
            Self::RemoveKey => "a removal of",
            Self::Requantize => "`quantize` with the option `allow_requantize`",
            Self::Strict => "the option `strict`",
            Self::TemplateFile => "a template",
            Self::TensorType => "the rule",
            Self::Chunks => "the option `chunks`",
            Self::DryRun => "the option `dry_run`",
            Self::KeepSplit => "the option `keep_split`",
            Self::PruneLayers => "the option `prune_layers`",
            Self::SplitMaxSize => "the option `split_max_size`",
            Self::TargetSize => "a target size",
            Self::Validate => "the option `validation`",
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(SPELLING.read().unwrap_or_else(PoisonError::into_inner)(*self))
    }
}
