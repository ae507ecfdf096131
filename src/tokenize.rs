//! Turns a text into a model's tokens, as llama-tokenize does.

use rustc_hash::FxHashMap;
use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::arch::Bert;
use crate::common::error::{InFile, Result};
use crate::source::Source;
use crate::tokenizer::{Controls, Token, Tokenizer};

/// The options of [`tokenize`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Begins with BOS if the vocabulary asks for it, and for a BERT model also ends with its EOS. This is the default.
    pub add_bos: bool,
    /// Reads the spelling of a control token as that token, and not as plain text. This is the default.
    pub parse_special: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            add_bos: true,
            parse_special: true,
        }
    }
}

/// Token ids with their text. Its JSON has two lists of one length, `tokens` and `pieces`.
#[derive(Clone, Debug)]
pub struct Tokens {
    ids: Vec<Token>,
    /// A long text has millions of tokens but only thousands of different ones, so each piece is kept once.
    pieces: FxHashMap<Token, Vec<u8>>,
    /// The names of the tokens that stand for no text, such as unused ones.
    names: FxHashMap<Token, String>,
}

impl Tokens {
    pub(crate) fn new(tokenizer: &Tokenizer, ids: Vec<Token>) -> Self {
        let mut pieces = FxHashMap::default();
        for &id in &ids {
            pieces.entry(id).or_insert_with(|| tokenizer.piece_with_special(id));
        }
        let mut names = FxHashMap::default();
        for (&id, piece) in &pieces {
            if piece.is_empty() {
                names.insert(id, tokenizer.vocabulary.text(id).to_owned());
            }
        }
        Self { ids, pieces, names }
    }

    /// The ids, in order.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// Each id with the bytes that it stands for, which may end in mid-character. A control token has its spelling.
    pub fn pieces(&self) -> impl Iterator<Item = (u32, &[u8])> {
        self.ids.iter().map(|id| (*id, self.pieces[id].as_slice()))
    }

    /// The vocabulary's name for a token among these whose piece is empty.
    pub fn name_of_empty(&self, id: u32) -> Option<&str> {
        self.names.get(&id).map(String::as_str)
    }
}

/// Serializes the pieces one at a time, so that no list of millions of strings is built.
struct Pieces<'a>(&'a Tokens);

impl Serialize for Pieces<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.pieces().map(|(_, piece)| String::from_utf8_lossy(piece)))
    }
}

impl Serialize for Tokens {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut members = serializer.serialize_struct("Tokens", 2)?;
        members.serialize_field("tokens", &self.ids)?;
        members.serialize_field("pieces", &Pieces(self))?;
        members.end()
    }
}

/// Tokenizes `text` with the vocabulary of `model`. It reads no weights.
pub fn tokenize(model: &Source, text: &str, options: &Options) -> Result<Tokens> {
    let tokenizer = Tokenizer::new(&model.metadata).in_file(&model.path)?;
    let controls = if options.parse_special {
        Controls::AsTokens
    } else {
        Controls::AsText
    };
    let mut ids = tokenizer.encode(text, controls);
    if options.add_bos
        && let Some(bos) = tokenizer.bos_to_add()
    {
        ids.insert(0, bos);
    }
    if options.add_bos && Bert::is_described_by(&model.metadata) {
        ids.extend(tokenizer.eos_to_add());
    }
    Ok(Tokens::new(&tokenizer, ids))
}
