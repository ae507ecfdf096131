//! `ggmill run` answers one prompt.

use ggmill::generate::{self, Prompt};

use crate::Outcome;
use crate::failure::Result;
use crate::options::Text;
use crate::reply::{Printer, ReplyFlags};
use crate::terminal::TerminalProgress;

/// Answer one prompt
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ggmill run -m smol.gguf -p \"What does a miller do?\" -n 100", mut_group("text", |group| group.required(true)))]
pub(super) struct Args {
    #[command(flatten)]
    text: Text,
    /// Continue the text as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system", "chat_template_kwargs"])]
    raw: bool,
    #[command(flatten)]
    flags: ReplyFlags,
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        let text = self.text.read()?.unwrap_or_default();
        let generating = &self.flags.generating;
        let nodes = generating.compute.apply()?;
        let source = generating.open()?;
        let prompt = if self.raw {
            Prompt::Raw(&text)
        } else {
            Prompt::Chat {
                system: self.flags.system.as_deref(),
                user: &text,
            }
        };
        let options = generating.options();
        let mut printer = Printer::new(&self.flags);
        let reply =
            nodes.install(|| generate::run(&source, prompt, &options, &TerminalProgress::default(), &mut printer))?;
        printer.finish(&reply)?;
        Ok(Outcome::Done)
    }
}
