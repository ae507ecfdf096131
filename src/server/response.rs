//! Responses, with the headers that all of them have.

use std::io;
use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::StatusCode;
use hyper::body::{Bytes, Frame};
use hyper::header::{self, HeaderValue};
use serde_json::Value as Json;

use super::lazy_json::{LazyJson, Pieces};
use super::refusal::Refusal;
use super::workers::Workers;

const JSON: &str = "application/json; charset=utf-8";
/// So much of a text is made on the thread of the connections, which saves a short one the trip to another.
const INLINE_BYTES: usize = 2 << 10;
const FRAME_BYTES: usize = 64 << 10;

pub(super) type Response = hyper::Response<UnsyncBoxBody<Bytes, io::Error>>;

fn with_body(content_type: &'static str, body: UnsyncBoxBody<Bytes, io::Error>) -> Response {
    let mut response = Response::new(body);
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn with_text(json: String) -> Response {
    with_body(JSON, Full::from(json).map_err(|never| match never {}).boxed_unsync())
}

pub(super) fn with_json(json: &Json) -> Response {
    with_text(json.to_string())
}

/// Adds to `frame` until it has `len` bytes. Returns the pieces that are left, unless they ran out.
fn fill(mut frame: String, mut pieces: Pieces, len: usize) -> (String, Option<Pieces>) {
    while frame.len() < len {
        match pieces.next() {
            Some(piece) => frame += &piece,
            None => return (frame, None),
        }
    }
    (frame, Some(pieces))
}

/// Makes the text of responses, one frame ahead of each client.
#[derive(Clone)]
pub(super) struct Serializer(Arc<Workers>);

impl Serializer {
    pub fn start() -> io::Result<Self> {
        Ok(Self(Arc::new(Workers::start("serialize", 1, 0)?)))
    }

    /// The first frame of a text is light work, and any later one is heavy.
    async fn next_frame(&self, pieces: Pieces, is_first: bool) -> Result<(String, Option<Pieces>), Refusal> {
        match fill(String::new(), pieces, if is_first { INLINE_BYTES } else { 0 }) {
            (start, Some(rest)) => {
                self.0
                    .run(usize::from(!is_first), || Ok(fill(start, rest, FRAME_BYTES)))
                    .await
            }
            whole => Ok(whole),
        }
    }

    fn frames(self, pieces: Pieces, is_first: bool) -> impl Stream<Item = io::Result<Frame<Bytes>>> {
        stream::try_unfold(
            (self, Some(pieces), is_first),
            |(serializer, pieces, is_first)| async move {
                let Some(pieces) = pieces else { return Ok(None) };
                // The status has been sent, so all that a bug can do is to break the connection.
                let next = serializer.next_frame(pieces, is_first).await;
                let (frame, rest) = next.map_err(|_| io::Error::from(io::ErrorKind::Other))?;
                Ok(Some((Frame::data(frame.into()), (serializer, rest, false))))
            },
        )
    }

    /// A short text is sent with its length, and a long one in chunks as it is made.
    pub async fn json(&self, json: LazyJson) -> Result<Response, Refusal> {
        let (first, rest) = self.next_frame(json.0, true).await?;
        let Some(rest) = rest else { return Ok(with_text(first)) };
        let frames = stream::iter([Ok(Frame::data(first.into()))]).chain(self.clone().frames(rest, false));
        Ok(with_body(JSON, StreamBody::new(frames).boxed_unsync()))
    }

    /// Each item of `texts` is sent as soon as it comes.
    pub fn events(&self, texts: impl Stream<Item = Pieces> + Send + 'static) -> Response {
        let serializer = self.clone();
        let frames = texts.flat_map(move |text| serializer.clone().frames(text, true));
        with_body("text/event-stream", StreamBody::new(frames).boxed_unsync())
    }
}

pub(super) fn refused(refusal: Refusal) -> Response {
    let mut response = with_json(&refusal.json());
    *response.status_mut() = StatusCode::from_u16(refusal.status).expect("a refusal has a real status");
    response
}
