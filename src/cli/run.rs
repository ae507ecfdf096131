//! `ggmill run`

use super::Outcome;
use super::options::Text;
use super::reply::Settings;
use super::terminal;
use crate::chat::Message;
use crate::common::error::{InFile, Result};
use crate::tokenizer::Controls;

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
    settings: Settings,
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        let text = self.text.read()?.unwrap_or_default();
        let (source, mut conversation) = self.settings.open()?;
        let prompt = match if self.raw {
            None
        } else {
            self.settings.template(&source)?
        } {
            Some(template) => {
                let messages = [self.settings.opening(), vec![Message::new("user", text)]].concat();
                template
                    .prompt(&conversation.engine.tokenizer, &messages)
                    .in_file(&source.path)?
            }
            None => {
                if !self.raw {
                    terminal::note("the model has no chat template, so it continues the text as it is");
                }
                conversation
                    .engine
                    .tokenizer
                    .encode_from_start(&text, Controls::AsTokens)
            }
        };
        self.settings.stream(&mut conversation, &prompt)?;
        Ok(Outcome::Done)
    }
}
