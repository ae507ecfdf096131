//! Holds a request's prompts to the vocabulary and to a slot's context.

use std::sync::Arc;

use super::Service;
use super::refusal::Refusal;
use crate::tokenizer::{Controls, Token};

impl Service {
    pub(super) fn check_tokens(&self, field: &str, tokens: &[Token]) -> Result<(), Refusal> {
        let count = self.engine.tokenizer.vocabulary.len();
        match tokens.iter().find(|&&token| token as usize >= count) {
            Some(token) => Err(Refusal::field(
                field,
                format!("there is no token {token} among {count}"),
            )),
            None => Ok(()),
        }
    }

    /// An upper bound on the length of the text of `tokens`.
    pub(super) fn most_bytes_of(&self, tokens: &[Token]) -> usize {
        let vocabulary = &self.engine.tokenizer.vocabulary;
        tokens.iter().map(|&token| vocabulary.text(token).len()).sum()
    }

    fn too_long(&self, field: &str, amount: &str, tokens: usize) -> Refusal {
        let context = self.config.context;
        let problem = format!("the prompt has {amount}{tokens} tokens, and a slot's context holds {context}");
        Refusal::field(field, problem)
            .with("type", "exceed_context_size_error")
            .with("n_prompt_tokens", tokens)
            .with("n_ctx", context)
    }

    pub(super) fn checked_prompt(&self, field: &str, tokens: Vec<Token>) -> Result<Arc<[Token]>, Refusal> {
        self.check_tokens(field, &tokens)?;
        match tokens.len() {
            0 => Err(Refusal::field(field, "the prompt is empty")),
            len if len > self.config.context => Err(self.too_long(field, "", len)),
            _ => Ok(tokens.into()),
        }
    }

    /// Refuses a text that could not fit even in the longest tokens, without the work of tokenizing it.
    pub(super) fn check_length(&self, field: &str, text: &str) -> Result<(), Refusal> {
        let least = text.len() / self.longest_token;
        if least > self.config.context {
            return Err(self.too_long(field, "at least ", least));
        }
        Ok(())
    }

    pub(super) fn encoded_prompt(&self, field: &str, text: &str) -> Result<Arc<[Token]>, Refusal> {
        self.check_length(field, text)?;
        self.checked_prompt(field, self.engine.tokenizer.encode_from_start(text, Controls::AsTokens))
    }
}
