//! The replies of `/completion`, llama-server's own route.

use serde_json::{Value as Json, json};

use super::{Envelope, Form, Usage};
use crate::engine::writer::Ending;
use crate::server::choices::Choice;

pub(in crate::server) struct Native {
    pub envelope: Envelope,
    pub settings: Json,
    pub returns_tokens: bool,
}

impl Native {
    fn take_news(&self, choice: &mut Choice) -> Json {
        let news = std::mem::take(&mut choice.news);
        let mut reply = json!({"index": choice.index, "content": news.text, "tokens": news.tokens, "stop": false});
        if self.envelope.has_odds {
            reply["completion_probabilities"] = self.envelope.entries(&news.odds);
        }
        let Some(summary) = &choice.summary else { return reply };
        let mut usage = Usage::default();
        usage.add(choice, true);
        let (stop_type, stopping_word) = match &summary.ending {
            Ending::EndToken => ("eos", ""),
            Ending::StopString(word) => ("word", word.as_str()),
            _ => ("limit", ""),
        };
        for (name, value) in [
            ("stop", json!(true)),
            ("id_slot", json!(summary.slot)),
            ("model", json!(self.envelope.model)),
            ("prompt", json!(self.envelope.engine.tokenizer.spell(&choice.prompt))),
            ("tokens_predicted", json!(usage.written)),
            ("tokens_evaluated", json!(usage.prompt)),
            ("tokens_cached", json!(usage.prompt + usage.timed)),
            ("truncated", json!(summary.ending == Ending::ContextFull)),
            ("stop_type", json!(stop_type)),
            ("stopping_word", json!(stopping_word)),
            ("generation_settings", self.settings.clone()),
            ("timings", usage.timings()),
        ] {
            reply[name] = value;
        }
        reply
    }
}

impl Form for Native {
    fn whole(&self, choices: &mut [Choice], _: &Usage) -> Json {
        let mut replies = Vec::from_iter(choices.iter_mut().map(|choice| {
            choice.news.tokens.retain(|_| self.returns_tokens);
            self.take_news(choice)
        }));
        if replies.len() == 1 {
            replies.remove(0)
        } else {
            replies.into()
        }
    }

    fn chunks(&self, choice: &mut Choice, _: Option<&Usage>) -> Vec<Json> {
        let has_news = !choice.news.tokens.is_empty() || choice.summary.is_some();
        Vec::from_iter(has_news.then(|| self.take_news(choice)))
    }

    fn closing(&self, _: &Usage) -> (Vec<Json>, &'static str) {
        (Vec::new(), "")
    }
}
