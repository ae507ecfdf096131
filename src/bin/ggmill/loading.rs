//! Defines the flags that say how a SOURCE is read, which every command that takes one shares.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use ggmill::{Needs, PartChoice, PreTokenizer, Setting, Source, SourceOptions};

use crate::failure::Result;
use crate::terminal::TerminalProgress;

/// Holds the adapters that one flag names, each with its scale.
#[derive(Clone)]
struct Adapters(Vec<(PathBuf, f32)>);

/// The flags that say how a model is opened.
#[derive(clap::Args)]
#[group(id = "loading")]
pub(super) struct Loading {
    /// Apply a LoRA adapter: a PEFT folder, a GGUF adapter or a Hub name. Commas separate several
    #[arg(long, value_name = "ADAPTER", value_parser = parse_adapters, help_heading = "Source")]
    lora: Vec<Adapters>,
    /// The same, with its changes multiplied by SCALE
    #[arg(long, value_name = "ADAPTER:SCALE", value_parser = parse_scaled_adapters, help_heading = "Source")]
    lora_scaled: Vec<Adapters>,
    /// If SOURCE is an adapter, the model that it is for [default: the one that it names]
    #[arg(long, value_name = "SOURCE", help_heading = "Source")]
    base_model: Option<PathBuf>,
    /// If a folder holds both weights and an adapter, take the weights as they are
    #[arg(long, help_heading = "Source")]
    already_merged: bool,
    /// Use this splitting rule, for a checkpoint whose own is not recognised
    #[arg(long, value_name = "NAME", help_heading = "Source")]
    pre_tokenizer: Option<PreTokenizer>,
    /// Leave out a checkpoint's added tokens that have no row in its embedding
    #[arg(long, help_heading = "Source")]
    drop_extra_tokens: bool,
    /// Go on even if plain English gets other token ids than from the original's tokenizer
    #[arg(long, help_heading = "Source")]
    pub allow_tokenizer_mismatch: bool,
}

/// The flags that say which parts of a model are written.
#[derive(clap::Args)]
#[group(id = "parts")]
pub(super) struct Parts {
    /// Write only the projector for pictures and sound, which otherwise goes beside the model
    #[arg(long, conflicts_with_all = ["no_mmproj", "mtp"], help_heading = "Parts")]
    mmproj: bool,
    /// Leave out the projector
    #[arg(long, help_heading = "Parts")]
    no_mmproj: bool,
    /// Write only the block for multi-token prediction, which otherwise stays in the model
    #[arg(long, conflicts_with = "no_mtp", help_heading = "Parts")]
    mtp: bool,
    /// Leave out that block
    #[arg(long, help_heading = "Parts")]
    no_mtp: bool,
}

impl Parts {
    /// Returns `options`, with the choices that these flags make.
    pub fn applied_to(&self, mut options: SourceOptions) -> SourceOptions {
        let choice = |alone, left_out| match (alone, left_out) {
            (true, _) => PartChoice::Alone,
            (_, true) => PartChoice::LeftOut,
            _ => PartChoice::Included,
        };
        options.mmproj = choice(self.mmproj, self.no_mmproj);
        options.mtp = choice(self.mtp, self.no_mtp);
        options
    }
}

/// Parses the value of `--lora`. Commas separate several adapters, unless the whole value is an existing path.
fn parse_adapters(text: &str) -> Result<Adapters, &'static str> {
    let names = if Path::new(text).exists() {
        vec![text]
    } else {
        text.split(',').collect()
    };
    if names.contains(&"") {
        return Err("a name is empty");
    }
    Ok(Adapters(names.into_iter().map(|name| (name.into(), 1.0)).collect()))
}

/// Parses `ADAPTER:SCALE`. The last colon counts, since a Hub name or a Windows path may have another.
fn split_scale(text: &str) -> Option<(PathBuf, f32)> {
    let (name, scale) = text.rsplit_once(':')?;
    let scale: f32 = scale.parse().ok()?;
    if name.is_empty() || !scale.is_finite() {
        return None;
    }
    Some((name.into(), scale))
}

/// Parses the value of `--lora-scaled`. Commas separate several adapters, unless they are part of an existing path.
fn parse_scaled_adapters(text: &str) -> Result<Adapters, &'static str> {
    if let Some((path, scale)) = split_scale(text)
        && path.exists()
    {
        return Ok(Adapters(vec![(path, scale)]));
    }
    match text.split(',').map(split_scale).collect() {
        Some(adapters) => Ok(Adapters(adapters)),
        None => Err("expected ADAPTER:SCALE, such as my-adapter:0.5"),
    }
}

/// Joins `--lora-scaled ADAPTER SCALE`, which older releases of llama.cpp take, into `--lora-scaled=ADAPTER:SCALE`.
pub(super) fn join_scales(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let has_separate_scale = |words: &[OsString]| {
        let is_number = words[2].to_str().is_some_and(|scale| scale.parse::<f32>().is_ok());
        words[0] == "--lora-scaled" && is_number && split_scale(&words[1].to_string_lossy()).is_none()
    };
    while let Some(index) = arguments.windows(3).position(has_separate_scale) {
        let scale = arguments.remove(index + 2);
        let adapter = arguments.remove(index + 1);
        let mut joined = OsString::from("--lora-scaled=");
        joined.extend([adapter, ":".into(), scale]);
        arguments[index] = joined;
    }
    arguments
}

impl Loading {
    /// Returns the library's options for these flags. They fetch only headers, so that a job can check its options and
    /// outputs before it downloads any weight.
    pub fn options(&self) -> SourceOptions {
        let mut options = SourceOptions::default();
        options.needs = Needs::Headers;
        for list in self.lora.iter().chain(&self.lora_scaled) {
            options.adapters.extend(list.0.clone());
        }
        options.base_model = self.base_model.clone();
        options.pre_tokenizer = self.pre_tokenizer;
        options.drop_extra_tokens = self.drop_extra_tokens;
        options.already_merged = self.already_merged;
        options.allow_tokenizer_mismatch = self.allow_tokenizer_mismatch;
        options
    }

    /// Returns these flags as words, for a command that is suggested to the user.
    pub fn words(&self) -> Vec<String> {
        let mut words = Vec::new();
        for (path, scale) in self.options().adapters {
            words.extend(["--lora-scaled".into(), format!("{}:{scale}", path.display())]);
        }
        if let Some(path) = &self.base_model {
            words.extend(["--base-model".into(), path.display().to_string()]);
        }
        if let Some(name) = self.pre_tokenizer {
            words.extend(["--pre-tokenizer".into(), name.to_string()]);
        }
        for (is_given, setting) in [
            (self.already_merged, Setting::AlreadyMerged),
            (self.drop_extra_tokens, Setting::DropExtraTokens),
            (self.allow_tokenizer_mismatch, Setting::AllowTokenizerMismatch),
        ] {
            if is_given {
                words.push(setting.flag().into());
            }
        }
        words
    }

    /// Opens the model at `path`, with the adapters that the flags name.
    pub fn open(&self, path: &Path) -> Result<Source> {
        Ok(Source::open_with(path, &self.options(), &TerminalProgress::default())?)
    }

    /// Opens a model that is to be compared with the one that the adapters are for.
    pub fn open_without_adapters(&self, path: &Path) -> Result<Source> {
        let mut options = self.options();
        options.needs = Needs::Weights;
        options.adapters.clear();
        options.base_model = None;
        Ok(Source::open_with(path, &options, &TerminalProgress::default())?)
    }
}
