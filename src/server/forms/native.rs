//! The replies of `/completion`, llama-server's own route.

use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::{Envelope, Form, Usage};
use crate::engine::decoder::Ending;
use crate::server::choices::Choice;
use crate::server::lazy_json::LazyJson;

pub(in crate::server) struct Native {
    pub envelope: Envelope,
    pub settings: Json,
    pub returns_tokens: bool,
}

impl Native {
    fn take_news(&self, choice: &mut Choice) -> LazyJson {
        let news = std::mem::take(&mut choice.news);
        let mut reply = json!({"index": choice.index, "content": news.text, "stop": false});
        let mut long_members = vec![("tokens", LazyJson::array(news.tokens.into_iter().map(Json::from)))];
        if self.envelope.has_logprobs {
            long_members.push(("completion_probabilities", self.envelope.entries(Arc::new(news.odds))));
        }
        let Some(summary) = &choice.summary else {
            return LazyJson::object(reply, long_members);
        };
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
        LazyJson::object(reply, long_members)
    }
}

impl Form for Native {
    fn whole(self: Box<Self>, mut choices: Vec<Choice>, _: &Usage) -> LazyJson {
        let reply = move |mut choice: Choice| {
            if !self.returns_tokens {
                choice.news.tokens.clear();
            }
            self.take_news(&mut choice)
        };
        if choices.len() == 1 {
            reply(choices.remove(0))
        } else {
            LazyJson::array(choices.into_iter().map(reply))
        }
    }

    fn chunks(&self, choice: &mut Choice, _: Option<&Usage>) -> Vec<LazyJson> {
        let has_news = !choice.news.tokens.is_empty() || choice.summary.is_some();
        Vec::from_iter(has_news.then(|| self.take_news(choice)))
    }

    fn closing(&self, _: &Usage) -> (Vec<LazyJson>, &'static str) {
        (Vec::new(), "")
    }
}
