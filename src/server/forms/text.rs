//! The replies of `/v1/completions`.

use serde_json::{Map, Value as Json, json};

use super::{Envelope, Form, Usage, finish_reason};
use crate::engine::Odds;
use crate::server::choices::Choice;

const OBJECT: &str = "text_completion";

pub(in crate::server) struct Text {
    pub envelope: Envelope,
    pub echoes: bool,
}

impl Text {
    /// In OpenAI's form, and under `content` in llama-server's.
    fn logprobs(&self, choice: &mut Choice, odds: &[Odds]) -> Json {
        // Nothing comes before a prompt's first token, so it has no odds.
        let first = (self.echoes && !choice.has_begun).then(|| (choice.prompt[0], None));
        let all = Vec::from_iter(
            first
                .into_iter()
                .chain(odds.iter().map(|odds| (odds.chosen.1, Some(odds)))),
        );
        let offsets = all.iter().map(|&(token, _)| {
            let offset = choice.characters_told;
            let bytes = self.envelope.engine.tokenizer.spelling(token);
            let starts_character = |byte: &&u8| **byte & 0xc0 != 0x80;
            choice.characters_told += bytes.iter().filter(starts_character).count();
            offset
        });
        let likeliest = |odds: &Odds| {
            let mut map = Map::new();
            for &(logprob, token) in odds.likeliest.iter().chain([&odds.chosen]) {
                map.entry(self.envelope.token_text(token)).or_insert(json!(logprob));
            }
            map
        };
        json!({
            "tokens": Vec::from_iter(all.iter().map(|&(token, _)| self.envelope.token_text(token))),
            "token_logprobs": Vec::from_iter(all.iter().map(|(_, odds)| odds.map(|odds| odds.chosen.0))),
            "top_logprobs": Vec::from_iter(all.iter().map(|(_, odds)| odds.map(likeliest))),
            "text_offset": Vec::from_iter(offsets),
            "content": self.envelope.entries(odds),
        })
    }

    fn take_news(&self, choice: &mut Choice) -> Json {
        let news = std::mem::take(&mut choice.news);
        let logprobs = self.envelope.has_odds.then(|| self.logprobs(choice, &news.odds));
        json!({"index": choice.index, "text": news.text, "logprobs": logprobs, "finish_reason": finish_reason(choice)})
    }
}

impl Form for Text {
    fn whole(&self, choices: &mut [Choice], usage: &Usage) -> Json {
        let choices = choices.iter_mut().map(|choice| self.take_news(choice));
        self.envelope.around(OBJECT, choices.collect(), Some(usage))
    }

    fn chunks(&self, choice: &mut Choice, usage: Option<&Usage>) -> Vec<Json> {
        if choice.news.text.is_empty() && choice.summary.is_none() {
            return Vec::new();
        }
        let usage = usage.filter(|_| !self.envelope.streams_usage);
        vec![self.envelope.around(OBJECT, vec![self.take_news(choice)], usage)]
    }

    fn closing(&self, usage: &Usage) -> (Vec<Json>, &'static str) {
        self.envelope.closing(OBJECT, usage)
    }
}
