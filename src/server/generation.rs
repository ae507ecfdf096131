//! Turns a request's jobs into its response, whole or streamed.

use std::iter::once;
use std::sync::Arc;
use std::time::Duration;

use futures_util::Stream;

use super::Service;
use super::choices::Choices;
use super::constraint::GrammarRequest;
use super::lazy_json::{LazyJson, Pieces, between};
use super::memory::Lease;
use super::queue::Events;
use super::refusal::Refusal;
use super::response::Response;
use crate::engine::scheduler::{Event, Job};

/// A silent stream gets a comment this often, so that no proxy takes it for dead.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// A request that has been read and found good.
pub(super) struct GenerationRequest {
    pub jobs: Vec<Job>,
    pub choices: Choices,
    pub streams: bool,
    /// It is compiled later, so that compiling holds up no request without a grammar.
    pub grammar: Option<GrammarRequest>,
    pub lease: Lease,
}

pub(super) async fn respond(
    service: &Arc<Service>,
    order: GenerationRequest,
    tenant: usize,
) -> Result<Response, Refusal> {
    let GenerationRequest {
        mut jobs,
        mut choices,
        streams,
        grammar,
        mut lease,
    } = order;
    if let Some(grammar) = grammar {
        let compiled = service.compile(grammar).await?;
        lease.grow(compiled.bytes())?;
        for job in &mut jobs {
            job.rules.constraint = Some(Box::new(service.grammars.follower(&compiled)));
        }
    }
    for job in &mut jobs {
        job.tenant = tenant;
    }
    let mut events = service.queue.submit(jobs).await?;
    if streams {
        return Ok(service.serializer.events(stream(choices, events, lease)));
    }
    while let Some((index, event)) = events.receiver.recv().await {
        if let Event::Decoded(written) = &event {
            // The buffers that gather a reply grow by doubling.
            lease.grow(2 * (size_of_val(&written.token) + written.text.len()))?;
        }
        choices.take(index, event)?;
    }
    drop(events);
    service.serializer.json(choices.whole()?.holding(lease)).await
}

/// An event for each of `chunks`, and then `end`.
fn data(chunks: Vec<LazyJson>, end: &str) -> Pieces {
    let events = chunks.into_iter().flat_map(|chunk| between("data: ", chunk.0, "\n\n"));
    Box::new(events.chain(once(end.into())))
}

/// Server-sent events. When the client hangs up, the body is dropped, and `events` with it.
fn stream(choices: Choices, events: Events, lease: Lease) -> impl Stream<Item = Pieces> {
    let next = move |state: Option<(Choices, Events, Lease)>| async move {
        let (mut choices, mut events, lease) = state?;
        let (text, goes_on) = match tokio::time::timeout(KEEP_ALIVE, events.receiver.recv()).await {
            Err(_) => (Ok(data(Vec::new(), ":\n\n")), true),
            Ok(Some((index, event))) => (
                choices.take(index, event).map(|()| data(choices.chunks(index), "")),
                true,
            ),
            Ok(None) => (choices.closing().map(|(chunks, end)| data(chunks, end)), false),
        };
        let state = (goes_on && text.is_ok()).then_some((choices, events, lease));
        Some((
            text.unwrap_or_else(|refusal| data(vec![refusal.json().into()], "")),
            state,
        ))
    };
    futures_util::stream::unfold(Some((choices, events, lease)), next)
}
