//! Reads a model's vocabulary from the `tokenizer.ggml.*` keys of its GGUF metadata: the text and type of each token,
//! the BPE merges, and the tokens that have a role, such as BOS and EOS.
//!
//! Like llama.cpp, it does not trust the metadata alone to say which tokens end generation, and also recognises them by
//! their text.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Merge, Merges, Token};
use crate::gguf::{Metadata, Value};

/// The type of a token. The discriminants are the values in `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// An ordinary piece of text.
    Normal = 1,
    /// The token for text that the vocabulary cannot express, such as `<unk>`.
    Unknown = 2,
    /// A marker such as `<|im_end|>`, which is not shown in generated text.
    Control = 3,
    /// An added token such as `<think>`, which is always matched whole, and is shown in generated text.
    UserDefined = 4,
    /// A placeholder that stands for no text, such as one that pads the vocabulary.
    Unused = 5,
    /// A token such as `<0x0A>`, which stands for one byte.
    Byte = 6,
}

impl Kind {
    /// Converts a value of `tokenizer.ggml.token_type`. An unknown value gives [`Self::Unused`].
    pub fn from_id(id: u32) -> Self {
        match id {
            1 => Self::Normal,
            2 => Self::Unknown,
            3 => Self::Control,
            4 => Self::UserDefined,
            6 => Self::Byte,
            _ => Self::Unused,
        }
    }

    /// Returns the type of a token that nothing marks as special, which its text decides.
    pub fn of_plain(text: &str) -> Self {
        if parse_byte_token(text).is_some() {
            Self::Byte
        } else {
            Self::Normal
        }
    }
}

/// The texts of the tokens that end generation in llama.cpp, whatever the metadata says.
pub(crate) const END_TEXTS: &[&str] = &[
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<reponame>",
    "<|call|>",
    "<|return|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|file_sep|>",
    "<|fim_pad|>",
    "<|im_end|>",
    "<|repo_name|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
];

/// The tokens that structure a reply in Harmony, the chat format of gpt-oss. They are treated as user-defined tokens,
/// so that they show in generated text, since nothing else tells the model's reasoning from its answer.
pub(super) const HARMONY_MARKERS: [&str; 5] = ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>"];

/// The roles whose tokens end generation: the ends of a sequence, a turn and a message, and three fill-in-the-middle
/// tokens.
const END_ROLES: [&str; 6] = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"];

/// Returns the byte that a token such as `<0x0A>` stands for, or `None` for any other text.
pub(super) fn parse_byte_token(text: &str) -> Option<u8> {
    let digits = text.strip_prefix("<0x")?.strip_suffix('>')?;
    if digits.len() != 2 {
        return None;
    }
    u8::from_str_radix(digits, 16).ok()
}

/// Returns the metadata key that holds the id of the token with this role, such as `eos`.
pub(crate) fn token_key(role: &str) -> String {
    format!("tokenizer.ggml.{role}_token_id")
}

/// The tokens of a model, which can be looked up by id or by text.
pub(crate) struct Vocabulary {
    /// The text of each token as the file stores it, by id.
    texts: Vec<Arc<str>>,
    /// The type of each token, by id.
    kinds: Vec<Kind>,
    /// The id for each text. If several tokens have the same text, this holds the last of them.
    ids: FxHashMap<Arc<str>, Token>,
    /// The tokens that end generation, which llama.cpp calls EOG tokens.
    pub ends: Vec<Token>,
    /// The beginning-of-sequence token.
    pub bos: Option<Token>,
    /// The tokens that a chat template may refer to, each with the name of its role in GGUF's keys, such as `eos`.
    pub roles: Vec<(&'static str, Token)>,
    /// Whether every text is to begin with BOS. If the metadata does not say, the type of tokenizer decides.
    pub(super) adds_bos: Option<bool>,
}

impl Vocabulary {
    /// Reads the tokens, their types and their roles.
    pub(super) fn read(metadata: &Metadata) -> Result<Self, String> {
        let texts: Vec<String> = metadata.required("tokenizer.ggml.tokens")?;
        let texts: Vec<Arc<str>> = texts.into_iter().map(Arc::from).collect();
        let mut vocabulary = Self {
            kinds: read_kinds(metadata, texts.len())?,
            ids: texts.iter().cloned().zip(0..).collect(),
            texts,
            ends: Vec::new(),
            bos: None,
            roles: Vec::new(),
            adds_bos: None,
        };
        if vocabulary.uses_harmony() {
            for marker in HARMONY_MARKERS {
                if let Some(id) = vocabulary.id(marker) {
                    vocabulary.kinds[id as usize] = Kind::UserDefined;
                }
            }
        }
        vocabulary.find_end_tokens(metadata)?;
        vocabulary.bos = vocabulary.read_role(metadata, "bos")?;
        vocabulary.roles = vocabulary.read_template_roles(metadata)?;
        vocabulary.adds_bos = metadata.optional("tokenizer.ggml.add_bos_token")?;
        Ok(vocabulary)
    }

    /// Whether this is a vocabulary for Harmony, the chat format of gpt-oss.
    fn uses_harmony(&self) -> bool {
        self.id("<|return|>").is_some() && self.id("<|call|>").is_some()
    }

    /// Returns the entry of [`END_TEXTS`], if any, that does not end generation in this vocabulary.
    fn excluded_end_text(&self) -> Option<&'static str> {
        if self.id("<|tool_response>").is_some() {
            // This is Gemma 4, in which "</s>" is an HTML tag.
            Some("</s>")
        } else if self.uses_harmony() {
            // gpt-oss goes on after "<|end|>", which closes its reasoning.
            Some("<|end|>")
        } else {
            None
        }
    }

    /// Fills in `self.ends`, first by the tokens' texts and then by their roles. A token that is found by its text also
    /// becomes a control token, unless it is user-defined.
    fn find_end_tokens(&mut self, metadata: &Metadata) -> Result<(), String> {
        let excluded_text = self.excluded_end_text();
        for &text in END_TEXTS {
            if Some(text) != excluded_text
                && let Some(id) = self.id(text)
            {
                self.ends.push(id);
                if self.kind(id) != Kind::UserDefined {
                    self.kinds[id as usize] = Kind::Control;
                }
            }
        }
        for role in END_ROLES {
            let Some(id) = self.read_role(metadata, role)? else {
                continue;
            };
            // With Harmony, the excluded token does not end generation even if the metadata says that it does.
            if self.uses_harmony() && Some(self.text(id)) == excluded_text {
                continue;
            }
            self.ends.push(id);
        }
        Ok(())
    }

    /// Reads the id of the token with this role, if the metadata has one. An id outside the vocabulary is an error.
    fn read_role(&self, metadata: &Metadata, role: &str) -> Result<Option<Token>, String> {
        let key = token_key(role);
        match metadata.optional::<Token>(&key)? {
            Some(id) if !self.contains(id) => Err(format!("{key} is {id}, but there are only {} tokens", self.len())),
            id => Ok(id),
        }
    }

    /// Reads the tokens that a chat template may refer to.
    fn read_template_roles(&self, metadata: &Metadata) -> Result<Vec<(&'static str, Token)>, String> {
        let mut roles = Vec::new();
        for role in ["bos", "eos"] {
            if let Some(id) = self.read_role(metadata, role)? {
                roles.push((role, id));
            }
        }
        // Only templates use these, so an invalid id is treated as absent. "seperator" is GGUF's own spelling.
        for role in ["unknown", "padding", "mask", "seperator"] {
            if let Ok(Some(id)) = self.read_role(metadata, role) {
                roles.push((role, id));
            }
        }
        Ok(roles)
    }

    /// Reads the BPE merges. Each is stored as two tokens' texts with a space between them, and its position in the
    /// list is its rank. A merge whose parts or result are not tokens can never show in the output, and is left out.
    pub(super) fn read_merges(&self, metadata: &Metadata) -> Result<Merges, String> {
        let Some(Value::Array(entries)) = metadata.get("tokenizer.ggml.merges") else {
            return Err("key tokenizer.ggml.merges is missing, or is not an array".into());
        };
        let mut merges = Merges::default();
        for (entry, rank) in entries.iter().zip(0..) {
            let text = entry.as_text().ok_or("key tokenizer.ggml.merges must hold strings")?;
            let Some((left, right)) = text.split_once(' ') else {
                continue;
            };
            if let Some(left_id) = self.id(left)
                && let Some(right_id) = self.id(right)
                && let Some(token) = self.id(&[left, right].concat())
            {
                merges.entry((left_id, right_id)).or_insert(Merge { rank, token });
            }
        }
        Ok(merges)
    }

    /// Returns the token that has the role `name`, such as `eos`.
    pub fn role(&self, name: &str) -> Option<Token> {
        let &(_, id) = self.roles.iter().find(|(role, _)| *role == name)?;
        Some(id)
    }

    /// The number of tokens.
    pub fn len(&self) -> usize {
        self.texts.len()
    }

    /// Whether `id` is the id of a token.
    pub(super) fn contains(&self, id: Token) -> bool {
        (id as usize) < self.len()
    }

    /// Returns the length in bytes of the longest token's text, and at least 1. No token decodes to more bytes than
    /// this.
    pub fn longest(&self) -> usize {
        self.texts.iter().map(|text| text.len()).fold(1, usize::max)
    }

    /// Returns a token's text as the file stores it, with `▁` or `Ġ` for a space. `Tokenizer::piece` decodes it.
    pub fn text(&self, id: Token) -> &str {
        &self.texts[id as usize]
    }

    pub fn kind(&self, id: Token) -> Kind {
        self.kinds[id as usize]
    }

    /// Looks up the token whose stored text is exactly `text`.
    pub fn id(&self, text: &str) -> Option<Token> {
        self.ids.get(text).copied()
    }

    /// Looks up the token such as `<0x0A>` that stands for `byte`.
    pub(super) fn byte_token(&self, byte: u8) -> Option<Token> {
        self.id(&format!("<0x{byte:02X}>"))
    }

    /// Whether generation stops when the model produces this token.
    pub fn ends_generation(&self, id: Token) -> bool {
        self.ends.contains(&id)
    }
}

/// Reads the type of each of the `token_count` tokens. If the metadata gives no types, all tokens are normal.
fn read_kinds(metadata: &Metadata, token_count: usize) -> Result<Vec<Kind>, String> {
    let Some(type_ids) = metadata.optional::<Vec<u32>>("tokenizer.ggml.token_type")? else {
        return Ok(vec![Kind::Normal; token_count]);
    };
    if type_ids.len() != token_count {
        return Err(format!(
            "there are {} token types for {token_count} tokens",
            type_ids.len()
        ));
    }
    Ok(type_ids.into_iter().map(Kind::from_id).collect())
}
