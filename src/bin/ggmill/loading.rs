//! The flags that say how a SOURCE is read, which every command that takes one shares.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use ggmill::{Needs, PreTokenizer, Source, SourceOptions};

use crate::failure::Result;
use crate::terminal::Bars;

/// The adapters that one flag names, each with its scale.
#[derive(Clone)]
struct Adapters(Vec<(PathBuf, f32)>);

#[derive(clap::Args)]
#[group(id = "loading")]
pub(super) struct Loading {
    /// Apply a LoRA adapter: a PEFT folder, a GGUF adapter or a Hub name. Commas separate several
    #[arg(long, value_name = "ADAPTER", value_parser = unscaled, help_heading = "Source")]
    lora: Vec<Adapters>,
    /// The same, with its changes multiplied by SCALE
    #[arg(long, value_name = "ADAPTER:SCALE", value_parser = scaled, help_heading = "Source")]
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

fn unscaled(text: &str) -> Result<Adapters, &'static str> {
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

fn with_scale(text: &str) -> Option<(PathBuf, f32)> {
    let (name, scale) = text.rsplit_once(':').filter(|(name, _)| !name.is_empty())?;
    Some((name.into(), scale.parse().ok().filter(|scale: &f32| scale.is_finite())?))
}

fn scaled(text: &str) -> Result<Adapters, &'static str> {
    let one = with_scale(text)
        .filter(|(path, _)| path.exists())
        .map(|adapter| vec![adapter]);
    let adapters = one.or_else(|| text.split(',').map(with_scale).collect());
    adapters
        .map(Adapters)
        .ok_or("expected ADAPTER:SCALE, such as my-adapter:0.5")
}

/// Joins `--lora-scaled ADAPTER SCALE`, which older releases of llama.cpp take, into today's form.
pub(super) fn join_scales(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let is_apart = |three: &[OsString]| {
        let is_number = three[2].to_str().is_some_and(|scale| scale.parse::<f32>().is_ok());
        three[0] == "--lora-scaled" && is_number && with_scale(&three[1].to_string_lossy()).is_none()
    };
    while let Some(at) = arguments.windows(3).position(is_apart) {
        let scale = arguments.remove(at + 2);
        let mut joined = OsString::from("--lora-scaled=");
        joined.extend([arguments.remove(at + 1), ":".into(), scale]);
        arguments[at] = joined;
    }
    arguments
}

impl Loading {
    /// The library's options for these flags. They fetch only headers, so that a job can check its options and outputs
    /// before it downloads any weight.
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

    pub fn open(&self, path: &Path) -> Result<Source> {
        Ok(Source::open_with(path, &self.options(), &Bars::default())?)
    }

    /// Opens a model that is to be compared with the one that the adapters are for.
    pub fn open_without_adapters(&self, path: &Path) -> Result<Source> {
        let mut options = self.options();
        options.needs = Needs::Weights;
        options.adapters.clear();
        options.base_model = None;
        Ok(Source::open_with(path, &options, &Bars::default())?)
    }
}
