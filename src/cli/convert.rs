//! `ggmill convert`

use std::path::PathBuf;

use super::Outcome;
use super::loading::Loading;
use super::options::Threads;
use super::replacing::Consent;
use super::terminal::Form;
use super::written::{self, Account};
use crate::common::error::Result;
use crate::common::text;
use crate::quantize::{FileType, adapter, conversion, natural_type};
use crate::source::Needs;
use crate::sys::atomic;

/// Convert a Hugging Face checkpoint to GGUF
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ggmill convert HuggingFaceTB/SmolLM2-135M-Instruct --outtype f16 --outfile smol-f16.gguf"
)]
pub(super) struct Args {
    /// The folder or Hub name of a checkpoint or a PEFT adapter; or a GGUF file that is not quantized
    source: PathBuf,
    /// The file to write [default: NAME-TYPE.gguf in the current folder]
    #[arg(short, long, alias = "output", value_name = "FILE")]
    outfile: Option<PathBuf>,
    /// The type of the matrices; auto keeps the checkpoint's own 16-bit type. For others, use `ggmill quantize`
    #[arg(long, default_value = "auto", ignore_case = true, value_parser = ["auto", "f32", "f16", "bf16", "q8_0", "tq2_0"])]
    outtype: String,
    /// Write the adapter alone, as llama.cpp's GGUF adapter; auto is then F32
    #[arg(long)]
    adapter_only: bool,
    /// Write TQ2_0 even from weights that are not ternary
    #[arg(long)]
    force: bool,
    /// Show each tensor's type and the exact size, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    threads: Threads,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    loading: Loading,
}

impl Args {
    /// `None` for auto.
    fn file_type(&self) -> Result<Option<FileType>> {
        (!self.outtype.eq_ignore_ascii_case("auto"))
            .then(|| self.outtype.parse())
            .transpose()
    }

    fn verb(&self) -> &'static str {
        if self.dry_run { "Would write" } else { "Wrote" }
    }

    fn convert_adapter(&self) -> Result<()> {
        let mut source = self.loading.open_for(Needs::Adapter, &self.source)?;
        if !source.has_weights && adapter::needs_base_weights(&source) {
            source = self.loading.open(&self.source)?;
        }
        let file_type = self.file_type()?.unwrap_or(FileType::F32);
        let plan = adapter::plan(&source, file_type)?;
        let output = self
            .outfile
            .clone()
            .unwrap_or_else(|| written::named_after(&source, &format!("{file_type}-LoRA")));
        if !self.dry_run {
            self.consent.write(&plan, &output, "Converting")?;
        }
        let matrices = text::count(plan.tensors.len() / 2, "tensor");
        let mut account = Account::of_files(self.verb(), &plan, &output)?;
        account.add(format!("An adapter for {matrices}"));
        account.show(self.form)
    }

    fn convert_model(&self) -> Result<()> {
        let source = self
            .loading
            .open_for(if self.dry_run { Needs::Headers } else { Needs::Weights }, &self.source)?;
        let file_type = self.file_type()?.unwrap_or_else(|| natural_type(&source));
        let output = self
            .outfile
            .clone()
            .unwrap_or_else(|| written::default_name(&source, &file_type.to_string()));
        let recipe = conversion(&source, file_type, self.force)?;
        let account = || Account::of_recipe(self.verb(), &source, &recipe, &output);
        if self.dry_run {
            return account()?.with_plan(&recipe).show(self.form);
        }
        self.consent.write(&recipe.plan, &output, "Converting")?;
        account()?.show(self.form)
    }

    pub fn run(self) -> Result<Outcome> {
        self.threads.apply()?;
        // Before anything is fetched.
        self.outfile
            .iter()
            .filter(|_| !self.dry_run)
            .try_for_each(|output| atomic::check_target(output, &[]))?;
        if self.adapter_only {
            self.convert_adapter()
        } else {
            self.convert_model()
        }?;
        Ok(Outcome::Done)
    }
}
