//! The replies of `/v1/chat/completions`.

use serde_json::{Value as Json, json};

use super::{Envelope, Form, Usage, finish_reason, random_id};
use crate::server::choices::Choice;

const CHUNK: &str = "chat.completion.chunk";

pub(in crate::server) struct Chat(pub Envelope);

impl Chat {
    /// The members of a message or a delta that are not empty, and the `logprobs`.
    fn take_news(&self, choice: &mut Choice) -> (Json, Json) {
        let news = std::mem::take(&mut choice.news);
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
        let odds = news
            .odds
            .iter()
            .filter(|odds| !vocabulary.ends_generation(odds.chosen.1));
        let logprobs = self.0.has_odds.then(|| json!({"content": self.0.entries(odds)}));
        (said, logprobs.into())
    }
}

impl Form for Chat {
    fn whole(&self, choices: &mut [Choice], usage: &Usage) -> Json {
        let choices = choices.iter_mut().map(|choice| {
            let (mut message, logprobs) = self.take_news(choice);
            message["role"] = json!("assistant");
            if message["content"].is_null() {
                message["content"] = json!("");
            }
            let reason = finish_reason(choice);
            json!({"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": reason})
        });
        self.0.around("chat.completion", choices.collect(), Some(usage))
    }

    fn chunks(&self, choice: &mut Choice, usage: Option<&Usage>) -> Vec<Json> {
        let index = choice.index;
        let chunk = |delta: Json, logprobs: Json, reason: Option<&str>| {
            let choice = json!({"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason});
            self.0.around(CHUNK, vec![choice], None)
        };
        let mut chunks = Vec::new();
        if !choice.has_begun {
            chunks.push(chunk(json!({"role": "assistant", "content": null}), Json::Null, None));
        }
        let (delta, logprobs) = self.take_news(choice);
        if delta != json!({}) || logprobs["content"].get(0).is_some() {
            chunks.push(chunk(delta, logprobs, None));
        }
        if let Some(reason) = finish_reason(choice) {
            let mut last = chunk(json!({}), Json::Null, Some(reason));
            if let Some(usage) = usage.filter(|_| !self.0.streams_usage) {
                last["timings"] = usage.timings();
            }
            chunks.push(last);
        }
        chunks
    }

    fn closing(&self, usage: &Usage) -> (Vec<Json>, &'static str) {
        self.0.closing(CHUNK, usage)
    }
}
