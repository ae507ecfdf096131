//! `ggmill completions` prints a completion script for a shell.

use clap::CommandFactory;
use clap_complete::Shell;

use crate::failure::Result;
use crate::{Outcome, Program, terminal};

/// Print a script that makes a shell complete commands and flags
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ggmill completions bash > ~/.local/share/bash-completion/completions/ggmill")]
pub(super) struct Args {
    /// The shell to write for
    shell: Shell,
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Program::command(), "ggmill", &mut script);
        terminal::write_stdout(script)?;
        Ok(Outcome::Done)
    }
}
