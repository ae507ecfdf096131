//! The responses of `/v1/chat/completions`, in the format of OpenAI's chat API.
//!
//! A complete response has a `message` for each choice. In a stream, each choice gets a first chunk with the role, then
//! chunks with a `delta` of reasoning, content or tool calls, and a last chunk with the finish reason.

use std::iter::once;
use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::{FormatContext, OutputFormat, StreamEnd, Usage, finish_reason, random_id, with_choices};
use crate::engine::Logprobs;
use crate::server::choices::Choice;
use crate::server::lazy_json::LazyJson;

/// The `object` member of a complete response.
const RESPONSE_OBJECT: &str = "chat.completion";
/// The `object` member of a streamed chunk.
const CHUNK_OBJECT: &str = "chat.completion.chunk";

/// Formats the output of one chat request.
pub(in crate::server) struct ChatFormat {
    pub context: FormatContext,
}

impl ChatFormat {
    /// Empties the choice's delta. Returns it as the members of a `message` or a `delta`, without those that would be
    /// empty, and with the logprobs of its tokens.
    fn take_delta(&self, choice: &mut Choice) -> (Json, Vec<Logprobs>) {
        let delta = std::mem::take(&mut choice.delta);
        let mut message = json!({});
        if !delta.reasoning.is_empty() {
            message["reasoning_content"] = delta.reasoning.into();
        }
        if !delta.content.is_empty() {
            message["content"] = delta.content.into();
        }
        let mut tool_calls = Vec::new();
        for call in delta.tool_calls {
            // OpenAI's API has the arguments as JSON within a string.
            let function = json!({"name": call.name, "arguments": Json::from(call.arguments).to_string()});
            let index = choice.tool_calls_sent;
            tool_calls.push(json!({"index": index, "id": random_id(), "type": "function", "function": function}));
            choice.tool_calls_sent += 1;
        }
        if !tool_calls.is_empty() {
            message["tool_calls"] = tool_calls.into();
        }

        // The end token is no part of the message, so its logprobs are left out.
        let vocabulary = &self.context.engine.tokenizer.vocabulary;
        let mut logprobs = delta.logprobs;
        logprobs.retain(|position| {
            let (_, token) = position.chosen;
            !vocabulary.ends_generation(token)
        });
        (message, logprobs)
    }

    /// Completes an entry of `choices`, by adding `logprobs` to its other `members`. That member is null unless the
    /// client asked for logprobs and some are given.
    fn with_logprobs(&self, members: Json, logprobs: Option<Vec<Logprobs>>) -> LazyJson {
        let logprobs = match logprobs {
            Some(logprobs) if self.context.include_logprobs => {
                LazyJson::object(vec![("content", self.context.logprobs_array(Arc::new(logprobs)))])
            }
            _ => Json::Null.into(),
        };
        LazyJson::extend_object(members, vec![("logprobs", logprobs)])
    }

    /// Makes a chunk with a `delta` for the choice at `index`, which has not finished.
    fn delta_chunk(&self, index: usize, delta: Json, logprobs: Option<Vec<Logprobs>>) -> LazyJson {
        // `None` leaves out the token usage.
        let top_level = self.context.top_level_members(CHUNK_OBJECT, None);
        let members = json!({"index": index, "delta": delta, "finish_reason": null});
        with_choices(top_level, once(self.with_logprobs(members, logprobs)))
    }

    /// Makes the last chunk for the choice at `index`. `usage` is given if this is the request's last choice to finish.
    fn finish_chunk(&self, index: usize, reason: &str, usage: Option<&Usage>) -> LazyJson {
        // `None` leaves out the token usage.
        let mut top_level = self.context.top_level_members(CHUNK_OBJECT, None);
        // The timings go in the stream's last chunk, which is this one unless a chunk with the usage follows.
        if let Some(usage) = usage
            && !self.context.include_usage
        {
            top_level["timings"] = usage.timings_json();
        }
        let members = json!({"index": index, "delta": {}, "finish_reason": reason});
        with_choices(top_level, once(self.with_logprobs(members, None)))
    }
}

impl OutputFormat for ChatFormat {
    fn full_response(self: Box<Self>, choices: Vec<Choice>, usage: &Usage) -> LazyJson {
        let top_level = self.context.top_level_members(RESPONSE_OBJECT, Some(usage));
        let entries = choices.into_iter().map(move |mut choice| {
            let (mut message, logprobs) = self.take_delta(&mut choice);
            message["role"] = json!("assistant");
            if message["content"].is_null() {
                message["content"] = json!("");
            }
            let members = json!({"index": choice.index, "message": message, "finish_reason": finish_reason(&choice)});
            self.with_logprobs(members, Some(logprobs))
        });
        with_choices(top_level, entries)
    }

    fn take_chunks(&self, choice: &mut Choice, usage: Option<&Usage>) -> Vec<LazyJson> {
        let mut chunks = Vec::new();
        if !choice.has_sent_chunk {
            chunks.push(self.delta_chunk(choice.index, json!({"role": "assistant", "content": null}), None));
        }
        let (delta, logprobs) = self.take_delta(choice);
        if delta != json!({}) || !logprobs.is_empty() {
            chunks.push(self.delta_chunk(choice.index, delta, Some(logprobs)));
        }
        if let Some(reason) = finish_reason(choice) {
            chunks.push(self.finish_chunk(choice.index, reason, usage));
        }
        chunks
    }

    fn stream_end(&self, usage: &Usage) -> StreamEnd {
        self.context.openai_stream_end(CHUNK_OBJECT, usage)
    }
}
