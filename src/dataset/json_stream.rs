//! Streams the records of a JSON file, each with the number of the line on which it starts.
//!
//! The file may have one record on each line (JSONL), records that are spread over several lines, or one list of records.
//! Only one record is in memory at a time.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufRead, Read};

use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserialize, Deserializer, Error as _, MapAccess, SeqAccess, Visitor};
use serde_json::{Value as Json, json};

use crate::common::text;

/// The size limit for one record. Parsed JSON can take dozens of times the memory of its text.
const MAX_RECORD_BYTES: usize = 8 << 20;

/// Receives a record, with its line and its size in bytes. It returns what is wrong with the record, if anything is.
pub(super) type OnRecord<'a> = &'a mut dyn FnMut(Json, usize, usize) -> Result<(), String>;

/// Where in the file the parser is. The reader updates it, and the visitor reads it.
#[derive(Default)]
struct Position {
    /// The number of line ends that have been read.
    line_ends: Cell<usize>,
    /// The line of the current record's first `{`, or 0 until that has been read.
    record_line: Cell<usize>,
    /// The bytes that have been read since the last record ended.
    record_bytes: Cell<usize>,
    /// The line of the record that was found to be bad, and the reason.
    problem: Cell<Option<(usize, String)>>,
}

impl Position {
    fn line(&self) -> usize {
        match self.record_line.get() {
            0 => self.line_ends.get() + 1,
            line => line,
        }
    }
}

/// Hands serde_json one byte at a time, as it asks for them, and keeps the [`Position`] up to date.
struct CountingReader<'a> {
    inner: &'a mut dyn BufRead,
    /// The bytes that have been taken from `inner`, and how many of them have been handed on.
    buffer: Vec<u8>,
    consumed: usize,
    position: &'a Position,
}

impl CountingReader<'_> {
    /// Returns the bytes that come next, which are none only at the end of the file.
    fn upcoming(&mut self) -> io::Result<&[u8]> {
        if self.consumed == self.buffer.len() {
            self.buffer.clear();
            self.consumed = 0;
            self.inner.take(1 << 16).read_to_end(&mut self.buffer)?;
        }
        Ok(&self.buffer[self.consumed..])
    }

    /// Skips the white space before a value, and the byte-order mark that each of several joined files may start with.
    /// Returns false at the end of the file.
    fn skip_to_value(&mut self) -> io::Result<bool> {
        while let Some(&byte) = self.upcoming()?.first() {
            if !byte.is_ascii_whitespace() && !"\u{feff}".as_bytes().contains(&byte) {
                return Ok(true);
            }
            self.read_exact(&mut [0])?;
        }
        Ok(false)
    }
}

impl Read for CountingReader<'_> {
    #[inline]
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let (Some(&byte), Some(first)) = (self.upcoming()?.first(), out.first_mut()) else {
            return Ok(0);
        };
        *first = byte;
        self.consumed += 1;
        let position = self.position;
        if byte == b'\n' {
            position.line_ends.update(|count| count + 1);
        } else if byte == b'{' {
            position.record_line.set(position.line());
        }
        position.record_bytes.update(|count| count + 1);
        if position.record_bytes.get() > MAX_RECORD_BYTES {
            let limit = text::size(MAX_RECORD_BYTES as u64);
            return Err(io::Error::other(format!(
                "a record is larger than the limit of {limit}"
            )));
        }
        Ok(1)
    }
}

/// Visits one top-level value of the file, and passes on the records in it.
struct TopLevel<'a> {
    position: &'a Position,
    on_record: OnRecord<'a>,
}

impl TopLevel<'_> {
    fn pass_on<E: serde::de::Error>(&mut self, record: Json) -> Result<(), E> {
        let line = self.position.line();
        if let Err(problem) = (self.on_record)(record, line, self.position.record_bytes.take()) {
            self.position.problem.set(Some((line, problem)));
            return Err(E::custom("a bad record"));
        }
        self.position.record_line.set(0);
        Ok(())
    }
}

impl<'de> Visitor<'de> for TopLevel<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object, or a list of objects")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, members: A) -> Result<(), A::Error> {
        let record = Json::deserialize(MapAccessDeserializer::new(members))?;
        self.pass_on(record)
    }

    /// A list holds either records, or the messages of one conversation.
    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        let mut messages = Vec::new();
        while let Some(item) = items.next_element::<Json>()? {
            if super::record::is_message(&item) {
                messages.push(item);
            } else if messages.is_empty() {
                self.pass_on(item)?;
            } else {
                return Err(A::Error::custom(
                    "a list has messages, and also something that has no role",
                ));
            }
        }
        if messages.is_empty() {
            return Ok(());
        }
        self.pass_on(json!(messages))
    }
}

/// Calls `on_record` for each record of `reader`. An error starts with the line of the record that it is about.
pub(super) fn for_each_record(reader: &mut dyn BufRead, on_record: OnRecord) -> Result<(), String> {
    let position = Position::default();
    let mut reader = CountingReader {
        inner: reader,
        buffer: Vec::new(),
        consumed: 0,
        position: &position,
    };
    while reader.skip_to_value().map_err(|error| error.to_string())? {
        let visitor = TopLevel {
            position: &position,
            on_record,
        };
        // An object or a list ends with its bracket, so the parser takes no byte of the next value.
        if let Err(error) = serde_json::Deserializer::from_reader(&mut reader).deserialize_any(visitor) {
            let (line, problem) = position
                .problem
                .take()
                .unwrap_or_else(|| (position.line(), describe(&error)));
            return Err(format!("line {line}: {problem}"));
        }
    }
    Ok(())
}

/// Words a parser's error without its position, which counts from the start of the value and not of the file.
fn describe(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let position = format!(" at line {} column {}", error.line(), error.column());
    let message = message.strip_suffix(&position).unwrap_or(&message);
    if error.is_io() {
        return message.into();
    }
    format!("invalid JSON: {message:.200}")
}
