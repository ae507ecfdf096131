//! Turns a request's jobs into its response, whole or streamed.

use std::convert::Infallible;
use std::time::Duration;

use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame};
use serde_json::Value as Json;

use super::Service;
use super::choices::Choices;
use super::queue::Events;
use super::refusal::Refusal;
use super::response::{self, Response};
use crate::engine::scheduler::Job;

/// A silent stream gets a comment this often, so that no proxy takes it for dead.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// A request that has been read and found good.
pub(super) struct Order {
    pub jobs: Vec<Job>,
    pub choices: Choices,
    pub streams: bool,
}

pub(super) async fn respond(service: &Service, order: Order) -> Result<Response, Refusal> {
    let mut choices = order.choices;
    let mut events = service.queue.submit(order.jobs).await?;
    if order.streams {
        return Ok(stream(choices, events));
    }
    while let Some((index, event)) = events.receiver.recv().await {
        choices.take(index, event)?;
    }
    Ok(response::with_json(&choices.whole()?))
}

/// Server-sent events. When the client hangs up, the body is dropped, and `events` with it.
fn stream(choices: Choices, events: Events) -> Response {
    let data = |chunks: Vec<Json>| String::from_iter(chunks.iter().map(|chunk| format!("data: {chunk}\n\n")));
    let next = move |state: Option<(Choices, Events)>| async move {
        let (mut choices, mut events) = state?;
        let (text, goes_on) = match tokio::time::timeout(KEEP_ALIVE, events.receiver.recv()).await {
            Err(_) => (Ok(":\n\n".into()), true),
            Ok(Some((index, event))) => (choices.take(index, event).map(|()| data(choices.chunks(index))), true),
            Ok(None) => (choices.closing().map(|(chunks, end)| data(chunks) + end), false),
        };
        let state = (goes_on && text.is_ok()).then_some((choices, events));
        let text = text.unwrap_or_else(|refusal| data(vec![refusal.json()]));
        Some((Ok::<_, Infallible>(Frame::data(Bytes::from(text))), state))
    };
    let body = StreamBody::new(futures_util::stream::unfold(Some((choices, events)), next));
    response::with_body("text/event-stream", body.boxed_unsync())
}
