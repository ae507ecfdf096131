//! The replies of `/v1/chat/completions`.

use std::iter::once;
use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::{Envelope, Form, Usage, finish_reason, random_id, with_choices};
use crate::engine::Logprobs;
use crate::server::choices::Choice;
use crate::server::lazy_json::LazyJson;

const CHUNK: &str = "chat.completion.chunk";

pub(in crate::server) struct Chat(pub Envelope);

impl Chat {
    /// The members of a message or a delta that are not empty, and the odds of its tokens.
    fn take_news(&self, choice: &mut Choice) -> (Json, Vec<Logprobs>) {
        let mut news = std::mem::take(&mut choice.news);
        let mut said = json!({});
        for (name, text) in [("reasoning_content", news.thought), ("content", news.text)] {
            if !text.is_empty() {
                said[name] = text.into();
            }
        }
        if !news.calls.is_empty() {
            let calls = news.calls.into_iter().map(|call| {
                let function = json!({"name": call.name, "arguments": Json::from(call.arguments).to_string()});
                choice.calls_told += 1;
                json!({"index": choice.calls_told - 1, "id": random_id(), "type": "function", "function": function})
            });
            said["tool_calls"] = calls.collect();
        }
        let vocabulary = &self.0.engine.tokenizer.vocabulary;
        news.odds.retain(|odds| !vocabulary.ends_generation(odds.chosen.1));
        (said, news.odds)
    }

    /// Adds the `logprobs` to the other members of a choice.
    fn with_logprobs(&self, members: Json, odds: Option<Vec<Logprobs>>) -> LazyJson {
        let logprobs = match odds {
            Some(odds) if self.0.has_logprobs => {
                LazyJson::object(json!({}), vec![("content", self.0.entries(Arc::new(odds)))])
            }
            _ => Json::Null.into(),
        };
        LazyJson::object(members, vec![("logprobs", logprobs)])
    }
}

impl Form for Chat {
    fn whole(self: Box<Self>, choices: Vec<Choice>, usage: &Usage) -> LazyJson {
        let head = self.0.head("chat.completion", Some(usage));
        let choices = choices.into_iter().map(move |mut choice| {
            let (mut message, odds) = self.take_news(&mut choice);
            message["role"] = json!("assistant");
            if message["content"].is_null() {
                message["content"] = json!("");
            }
            let members = json!({"index": choice.index, "message": message, "finish_reason": finish_reason(&choice)});
            self.with_logprobs(members, Some(odds))
        });
        with_choices(head, choices)
    }

    fn chunks(&self, choice: &mut Choice, usage: Option<&Usage>) -> Vec<LazyJson> {
        let index = choice.index;
        let head = || self.0.head(CHUNK, None);
        let chunk = |head: Json, delta: Json, odds: Option<Vec<Logprobs>>, reason: Option<&str>| {
            let members = json!({"index": index, "delta": delta, "finish_reason": reason});
            with_choices(head, once(self.with_logprobs(members, odds)))
        };
        let mut chunks = Vec::new();
        if !choice.has_begun {
            chunks.push(chunk(head(), json!({"role": "assistant", "content": null}), None, None));
        }
        let (delta, odds) = self.take_news(choice);
        if delta != json!({}) || !odds.is_empty() {
            chunks.push(chunk(head(), delta, Some(odds), None));
        }
        if let Some(reason) = finish_reason(choice) {
            let mut head = head();
            if let Some(usage) = usage.filter(|_| !self.0.streams_usage) {
                head["timings"] = usage.timings();
            }
            chunks.push(chunk(head, json!({}), None, Some(reason)));
        }
        chunks
    }

    fn closing(&self, usage: &Usage) -> (Vec<LazyJson>, &'static str) {
        self.0.closing(CHUNK, usage)
    }
}
