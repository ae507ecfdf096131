//! Turns the bytes of decoded tokens into text that is safe to stream, and finds stop strings in it.
//!
//! A token may end in the middle of a UTF-8 character, and a stop string may span several tokens. So the decoder passes
//! each token's bytes through a [`StopStringFilter`], which holds back whatever a later token could still change.

use std::sync::Arc;

use crate::common::text;

/// A buffer that lets out only whole characters, and no part of a stop string.
#[derive(Default)]
pub(super) struct StopStringFilter {
    stop_strings: Arc<[String]>,
    /// The first bytes of a character that the next token may complete.
    partial_character: Vec<u8>,
    /// The text that has not been released yet, because it is new or may be the start of a stop string.
    pending: String,
}

/// Returns the number of bytes at the end of `bytes` that begin a UTF-8 character without completing it.
fn partial_character_len(bytes: &[u8]) -> usize {
    let Some(last_chunk) = bytes.utf8_chunks().last() else {
        return 0;
    };
    let tail = last_chunk.invalid();
    match str::from_utf8(tail) {
        // An error has no length if the input ended too early, and not at a wrong byte.
        Err(error) if error.error_len().is_none() => tail.len(),
        _ => 0,
    }
}

impl StopStringFilter {
    pub fn new(stop_strings: Arc<[String]>) -> Self {
        Self {
            stop_strings,
            ..Self::default()
        }
    }

    /// Tells whether the bytes so far end in the middle of a UTF-8 character.
    pub fn is_in_mid_character(&self) -> bool {
        !self.partial_character.is_empty()
    }

    /// Adds the bytes of one token. Returns the characters that they complete, whether or not [`Self::release`] will
    /// hold those back. Invalid bytes become U+FFFD.
    pub fn push(&mut self, piece: &[u8]) -> String {
        let bytes = &mut self.partial_character;
        bytes.extend(piece);
        let complete_len = bytes.len() - partial_character_len(bytes);
        let text = String::from_utf8_lossy(bytes.drain(..complete_len).as_slice()).into_owned();
        self.pending.push_str(&text);
        text
    }

    /// Takes out the pending text that can be shown. If a stop string has appeared, it returns the text before the
    /// earliest one, and that stop string. Once the reply `is_finished`, a mere start of a stop string is released too.
    pub fn release(&mut self, is_finished: bool) -> (String, Option<String>) {
        let earliest_match = self
            .stop_strings
            .iter()
            .filter_map(|stop| Some((self.pending.find(stop)?, stop)))
            .min();
        if let Some((start, stop)) = earliest_match {
            return (text::take_start(&mut self.pending, start), Some(stop.clone()));
        }

        let mut safe_len = self.pending.len();
        if !is_finished {
            for stop in self.stop_strings.iter() {
                safe_len = safe_len.min(text::partial_match_start(&self.pending, stop));
            }
        }
        (text::take_start(&mut self.pending, safe_len), None)
    }
}

#[cfg(test)]
mod tests {
    use super::StopStringFilter;

    /// Pushes `pieces` as the tokens of a whole reply, and returns what is released after each.
    fn released(stop_strings: &[&str], pieces: &[&[u8]]) -> Vec<(String, Option<String>)> {
        let mut filter = StopStringFilter::new(stop_strings.iter().map(|&stop| stop.into()).collect());
        let mut results = Vec::new();
        for (index, piece) in pieces.iter().enumerate() {
            filter.push(piece);
            results.push(filter.release(index + 1 == pieces.len()));
        }
        results
    }

    #[test]
    fn a_character_split_over_tokens_comes_out_whole() {
        let results = released(&[], &[b"a\xf0\x9f", b"\x99", b"\x82\xffb\xc3"]);
        assert_eq!(results, ["a", "", "🙂\u{fffd}b"].map(|text| (text.into(), None)));
    }

    #[test]
    fn the_start_of_a_stop_string_is_held_until_it_is_decided() {
        let results = released(&["éé!", "z"], &[b"a\xc3", b"\xa9", "éé".as_bytes(), b"!z"]);
        let expected = [("a", None), ("", None), ("é", None), ("", Some("éé!"))];
        assert_eq!(
            results,
            expected.map(|(text, stop)| (text.into(), stop.map(String::from)))
        );
        assert_eq!(released(&["abc"], &[b"xa", b"b"])[1], ("ab".into(), None));
    }
}
