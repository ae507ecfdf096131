//! A streaming parser that extracts tool calls from a model's answer.
//!
//! The server feeds it the answer piece by piece, after any reasoning has been removed. It gets back the text to send
//! as `content`, and each call once it is complete. Text that only looks like a call stays text.

use std::sync::Arc;

use super::{Call, Syntax, Tool};
use crate::chat::markers::Delimiters;
use crate::common::text;

/// The parser's state for one answer. Its output does not depend on how the answer is cut into pieces.
#[derive(Clone)]
pub(crate) struct CallParser {
    syntax: Syntax,
    tools: Arc<[Tool]>,
    /// Text that is held back: an incomplete call, the possible start of one, or white space that may precede one.
    pending: String,
    /// Every closing delimiter before this byte offset in `pending` has been tried, and did not end a well-formed call.
    searched_until: usize,
    /// Whether any text has been returned. In a syntax without delimiters, no call can follow text.
    has_emitted_text: bool,
    /// Whether only white space has followed the last call. Such white space is dropped.
    is_after_call: bool,
}

impl CallParser {
    pub fn new(syntax: Syntax, tools: Arc<[Tool]>) -> Self {
        Self {
            syntax,
            tools,
            pending: String::new(),
            searched_until: 0,
            has_emitted_text: false,
            is_after_call: false,
        }
    }

    /// Adds the next piece of the answer. Returns the text that is now known not to be part of a call, and the calls
    /// that this piece completes. With `is_last`, nothing is held back.
    pub fn push(&mut self, piece: &str, is_last: bool) -> (String, Vec<Call>) {
        self.pending.push_str(piece);
        let Some(delimiters) = self.syntax.delimiters() else {
            return self.take_undelimited_call(is_last);
        };
        let mut text = String::new();
        let mut calls = Vec::new();
        self.take_delimited_calls(delimiters, &mut text, &mut calls);
        if is_last {
            // Only at the end is it certain that a call is malformed. The rest is parsed again, one closing delimiter
            // at a time, so that a malformed call does not swallow the calls after it.
            let rest = std::mem::take(&mut self.pending);
            for segment in rest.split_inclusive(delimiters.closing) {
                self.pending = segment.into();
                self.searched_until = 0;
                self.take_delimited_calls(delimiters, &mut text, &mut calls);
                text += &self.take_text(self.pending.len());
            }
        }
        (text, calls)
    }

    /// Moves each complete call from the pending text to `calls`, and the text around them to `text`.
    fn take_delimited_calls(&mut self, delimiters: Delimiters, text: &mut String, calls: &mut Vec<Call>) {
        while let Some(call_start) = self.pending.find(delimiters.opening) {
            *text += &self.take_text_before(call_start);
            match self.take_first_call(delimiters) {
                Some(call) => calls.push(call),
                None => return,
            }
        }
        *text += &self.take_text_before(text::partial_match_start(&self.pending, delimiters.opening));
    }

    /// Parses and removes the first call in the pending text, if it is complete. A closing delimiter may also occur
    /// inside an argument, so each one is tried in turn as the end of the call.
    fn take_first_call(&mut self, Delimiters { opening, closing }: Delimiters) -> Option<Call> {
        let body_start = self.pending.find(opening)? + opening.len();
        loop {
            let search_start = self.searched_until.max(body_start);
            let body_end = search_start + self.pending[search_start..].find(closing)?;
            self.searched_until = body_end + closing.len();
            if let Some(call) = self.syntax.parse_call(&self.pending[body_start..body_end], &self.tools) {
                self.pending.drain(..self.searched_until);
                self.searched_until = 0;
                self.is_after_call = true;
                return Some(call);
            }
        }
    }

    /// Handles a syntax without delimiters, in which a call is the whole answer. An answer that starts with `{` is held
    /// back until it ends, and any other is passed on at once.
    fn take_undelimited_call(&mut self, is_last: bool) -> (String, Vec<Call>) {
        let start = self.pending.trim_start();
        let may_be_call = !self.has_emitted_text && (start.is_empty() || start.starts_with('{'));
        if may_be_call {
            if !is_last {
                return (String::new(), Vec::new());
            }
            if let Some(call) = self.syntax.parse_call(&self.pending, &self.tools) {
                return (String::new(), vec![call]);
            }
        }
        (self.take_text(self.pending.len()), Vec::new())
    }

    /// Takes the text before a call that starts, or may start, at byte `call_start`. White space directly before it
    /// stays pending, because it is dropped along with the call.
    fn take_text_before(&mut self, call_start: usize) -> String {
        self.take_text(self.pending[..call_start].trim_end().len())
    }

    /// Removes the first `len` bytes of the pending text and returns them, unless they are only white space after a
    /// call.
    fn take_text(&mut self, len: usize) -> String {
        let taken = text::take_start(&mut self.pending, len);
        if taken.trim().is_empty() && self.is_after_call {
            return String::new();
        }
        self.has_emitted_text |= !taken.is_empty();
        self.is_after_call = false;
        taken
    }
}
