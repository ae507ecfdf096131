//! Turns the bytes of tokens into text that can be shown: whole characters, and no part of a stop string.

use std::sync::Arc;

use crate::common::text;

#[derive(Default)]
pub(super) struct Stops {
    words: Arc<[String]>,
    /// A character that the next token may complete.
    unfinished: Vec<u8>,
    /// What may be the start of a stop string.
    held: String,
}

impl Stops {
    pub fn new(words: Arc<[String]>) -> Self {
        Self {
            words,
            ..Self::default()
        }
    }

    pub fn is_in_mid_character(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Returns the text that `piece` makes whole, held back or not.
    pub fn push(&mut self, piece: &[u8]) -> String {
        self.unfinished.extend(piece);
        let tail = self.unfinished.utf8_chunks().last();
        let tail = tail.map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.unfinished.len() - if may_go_on { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(self.unfinished.drain(..whole).as_slice()).into_owned();
        self.held.push_str(&text);
        text
    }

    /// The text that is certain, and the stop string that came after it, if any. At the end, all is certain.
    pub fn release(&mut self, is_end: bool) -> (String, Option<String>) {
        let found = self.words.iter().filter_map(|word| Some((self.held.find(word)?, word)));
        if let Some((start, word)) = found.min() {
            return (text::take_start(&mut self.held, start), Some(word.clone()));
        }
        let starts = self.words.iter().map(|word| text::possible_start(&self.held, word));
        let certain = starts.min().filter(|_| !is_end).unwrap_or(self.held.len());
        (text::take_start(&mut self.held, certain), None)
    }
}

#[cfg(test)]
mod tests {
    use super::Stops;

    fn released(words: &[&str], pieces: &[&[u8]]) -> Vec<(String, Option<String>)> {
        let mut stops = Stops::new(words.iter().map(|&word| word.into()).collect());
        let results = pieces.iter().enumerate().map(|(index, piece)| {
            stops.push(piece);
            stops.release(index + 1 == pieces.len())
        });
        results.collect()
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
            expected.map(|(text, word)| (text.into(), word.map(String::from)))
        );
        assert_eq!(released(&["abc"], &[b"xa", b"b"])[1], ("ab".into(), None));
    }
}
