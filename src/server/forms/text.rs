//! The replies of `/v1/completions`.

use std::iter::once;
use std::sync::Arc;

use serde_json::{Map, Value as Json, json};

use super::{Envelope, Form, Usage, finish_reason, with_choices};
use crate::engine::Logprobs;
use crate::server::choices::Choice;
use crate::server::lazy_json::LazyJson;
use crate::tokenizer::Token;

const OBJECT: &str = "text_completion";

pub(in crate::server) struct Text {
    pub envelope: Envelope,
    pub echoes: bool,
}

impl Text {
    /// In OpenAI's form, and under `content` in llama-server's.
    fn logprobs(&self, choice: &mut Choice, odds: Vec<Logprobs>) -> LazyJson {
        // Nothing comes before a prompt's first token, so it has no odds.
        let first = (self.echoes && !choice.has_begun).then(|| choice.prompt[0]);
        let without_odds = usize::from(first.is_some());
        let tokens: Vec<Token> = first.into_iter().chain(odds.iter().map(|odds| odds.chosen.1)).collect();
        let mut offsets = Vec::new();
        for &token in &tokens {
            offsets.push(choice.characters_told);
            let bytes = self.envelope.engine.tokenizer.spelling(token);
            let starts_character = |byte: &&u8| **byte & 0xc0 != 0x80;
            choice.characters_told += bytes.iter().filter(starts_character).count();
        }
        let odds = Arc::new(odds);
        let len = tokens.len();
        let column = |cell: fn(&Envelope, &Logprobs) -> Json| {
            let odds = Arc::clone(&odds);
            self.envelope
                .array(len, move |envelope, index| match index.checked_sub(without_odds) {
                    Some(index) => cell(envelope, &odds[index]),
                    None => Json::Null,
                })
        };
        let texts = self
            .envelope
            .array(len, move |envelope, index| json!(envelope.token_text(tokens[index])));
        let members = vec![
            ("tokens", texts),
            ("token_logprobs", column(|_, odds| json!(odds.chosen.0))),
            ("top_logprobs", column(likeliest)),
            ("text_offset", LazyJson::array(offsets.into_iter().map(Json::from))),
            ("content", self.envelope.entries(odds)),
        ];
        LazyJson::object(json!({}), members)
    }

    fn take_news(&self, choice: &mut Choice) -> LazyJson {
        let news = std::mem::take(&mut choice.news);
        let logprobs = if self.envelope.has_logprobs {
            self.logprobs(choice, news.odds)
        } else {
            Json::Null.into()
        };
        let members = json!({"index": choice.index, "text": news.text, "finish_reason": finish_reason(choice)});
        LazyJson::object(members, vec![("logprobs", logprobs)])
    }
}

/// The alternatives and the chosen token, by their texts.
fn likeliest(envelope: &Envelope, odds: &Logprobs) -> Json {
    let mut map = Map::new();
    for &(logprob, token) in odds.likeliest.iter().chain([&odds.chosen]) {
        map.entry(envelope.token_text(token)).or_insert(json!(logprob));
    }
    map.into()
}

impl Form for Text {
    fn whole(self: Box<Self>, choices: Vec<Choice>, usage: &Usage) -> LazyJson {
        let head = self.envelope.head(OBJECT, Some(usage));
        with_choices(
            head,
            choices.into_iter().map(move |mut choice| self.take_news(&mut choice)),
        )
    }

    fn chunks(&self, choice: &mut Choice, usage: Option<&Usage>) -> Vec<LazyJson> {
        if choice.news.text.is_empty() && choice.summary.is_none() {
            return Vec::new();
        }
        let usage = usage.filter(|_| !self.envelope.streams_usage);
        vec![with_choices(
            self.envelope.head(OBJECT, usage),
            once(self.take_news(choice)),
        )]
    }

    fn closing(&self, usage: &Usage) -> (Vec<LazyJson>, &'static str) {
        self.envelope.closing(OBJECT, usage)
    }
}
