//! Keeps an output from replacing another model unnoticed: a person is asked, and a script is told.

use std::io::IsTerminal;
use std::path::Path;

use super::format::printable;
use super::terminal::{self, Bars};
use crate::common::error::{Doing, Error, Result};
use crate::write::{Plan, Replaced};

#[derive(clap::Args)]
pub(super) struct Consent {
    /// Do not ask on a terminal before the output replaces a different model
    #[arg(short, long)]
    yes: bool,
}

fn agrees(Replaced { path, description }: &Replaced) -> Result<bool> {
    terminal::tell(&printable(&format!(
        "{} holds {description}. Replace it? [y/N]",
        path.display()
    )));
    let mut answer = String::new();
    std::io::stdin()
        .read_line(&mut answer)
        .doing("read", Path::new("standard input"))?;
    Ok(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
}

/// Says what is gone, once it is.
pub(super) fn report(replaced: Option<Replaced>) {
    if let Some(Replaced { path, description }) = replaced {
        terminal::note(&format!("replaced {}, which held {description}", path.display()));
    }
}

impl Consent {
    /// Returns what is to [`report`] afterwards.
    pub fn ask(&self, plan: &Plan, output: &Path) -> Result<Option<Replaced>> {
        let can_ask = !self.yes && std::io::stdin().is_terminal() && std::io::stderr().is_terminal();
        match plan.replaces(output)? {
            Some(replaced) if can_ask && !agrees(&replaced)? => Err(Error::file(
                &replaced.path,
                "it stays as it was, and nothing was written",
            )),
            replaced => Ok(replaced),
        }
    }

    pub fn write(&self, plan: &Plan, output: &Path, stage: &str) -> Result<()> {
        let replaced = self.ask(plan, output)?;
        plan.write(output, stage, &Bars::default())?;
        report(replaced);
        Ok(())
    }
}
