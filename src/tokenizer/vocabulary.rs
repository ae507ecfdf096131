//! A model's tokens: their texts, their kinds, and those with a role.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Merges, Token};
use crate::gguf::{Metadata, Value};

/// `tokenizer.ggml.token_type`
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

impl Kind {
    pub fn from_id(id: u32) -> Self {
        let kinds = [
            Self::Normal,
            Self::Unknown,
            Self::Control,
            Self::UserDefined,
            Self::Byte,
        ];
        kinds
            .into_iter()
            .find(|&kind| kind as u32 == id)
            .unwrap_or(Self::Unused)
    }

    /// The kind of a token that nothing marks as special.
    pub fn of_plain(text: &str) -> Self {
        if byte_of_token(text).is_some() {
            Self::Byte
        } else {
            Self::Normal
        }
    }
}

/// Tokens that end generation in llama.cpp, whatever the metadata says.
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

/// The marks within a reply of gpt-oss, which only the text can tell its thought from its answer by.
pub(super) const HARMONY_MARKS: [&str; 5] = ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>"];

/// The byte that a token such as `<0x0A>` stands for.
pub(super) fn byte_of_token(text: &str) -> Option<u8> {
    u8::from_str_radix(
        text.strip_prefix("<0x")?
            .strip_suffix('>')
            .filter(|digits| digits.len() == 2)?,
        16,
    )
    .ok()
}

pub(crate) struct Vocabulary {
    texts: Vec<Arc<str>>,
    kinds: Vec<Kind>,
    ids: FxHashMap<Arc<str>, Token>,
    /// The tokens that end generation.
    pub ends: Vec<Token>,
    pub bos: Option<Token>,
    /// The tokens that a chat template may name, by their names in GGUF's keys.
    pub roles: Vec<(&'static str, Token)>,
    pub(super) adds_bos: Option<bool>,
}

/// The key of the token with this role, such as `eos`.
pub(crate) fn token_key(role: &str) -> String {
    format!("tokenizer.ggml.{role}_token_id")
}

impl Vocabulary {
    pub(super) fn read(metadata: &Metadata) -> Result<Self, String> {
        let texts: Vec<String> = metadata.required("tokenizer.ggml.tokens")?;
        let texts: Vec<Arc<str>> = texts.into_iter().map(Arc::from).collect();
        let mut kinds = match metadata.optional::<Vec<u32>>("tokenizer.ggml.token_type")? {
            Some(kinds) if kinds.len() == texts.len() => kinds.into_iter().map(Kind::from_id).collect(),
            Some(kinds) => {
                return Err(format!(
                    "there are {} token types for {} tokens",
                    kinds.len(),
                    texts.len()
                ));
            }
            None => vec![Kind::Normal; texts.len()],
        };
        let ids: FxHashMap<_, _> = texts.iter().cloned().zip(0..).collect();
        let role = |role: &str| match metadata.optional::<Token>(&token_key(role))? {
            Some(id) if id as usize >= texts.len() => Err(format!(
                "{} is {id}, but there are only {} tokens",
                token_key(role),
                texts.len()
            )),
            id => Ok(id),
        };

        let is_harmony = ["<|return|>", "<|call|>"].iter().all(|&text| ids.contains_key(text));
        for &id in HARMONY_MARKS
            .iter()
            .filter_map(|&text| ids.get(text))
            .filter(|_| is_harmony)
        {
            kinds[id as usize] = Kind::UserDefined;
        }
        // Gemma 4 has "</s>" as a tag of HTML, and gpt-oss goes on after "<|end|>".
        let ordinary = if ids.contains_key("<|tool_response>") {
            "</s>"
        } else if is_harmony {
            "<|end|>"
        } else {
            ""
        };
        let mut ends: Vec<Token> = END_TEXTS
            .iter()
            .filter(|&&text| text != ordinary)
            .filter_map(|&text| ids.get(text).copied())
            .collect();
        for &id in ends
            .iter()
            .filter(|&&id| kinds[id as usize] != Kind::UserDefined)
            .collect::<Vec<_>>()
        {
            kinds[id as usize] = Kind::Control;
        }
        for name in ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"] {
            ends.extend(role(name)?);
        }
        ends.retain(|&id| !is_harmony || *texts[id as usize] != *ordinary);
        let bos = role("bos")?;
        let mut roles = Vec::new();
        for name in ["bos", "eos"] {
            roles.extend(role(name)?.map(|id| (name, id)));
        }
        // Nothing else uses these, so one that is out of range is as good as absent.
        roles.extend(
            ["unknown", "padding", "mask", "seperator"]
                .into_iter()
                .filter_map(|name| Some((name, role(name).ok()??))),
        );
        let adds_bos = metadata.optional("tokenizer.ggml.add_bos_token")?;
        Ok(Self {
            texts,
            kinds,
            ids,
            ends,
            bos,
            roles,
            adds_bos,
        })
    }

    /// A merge whose parts or result are not tokens can never show in the output, and is left out.
    pub(super) fn read_merges(&self, metadata: &Metadata) -> Result<Merges, String> {
        let Some(Value::Array(list)) = metadata.get("tokenizer.ggml.merges") else {
            return Err("key tokenizer.ggml.merges is missing, or is not an array".into());
        };
        let mut merges = Merges::default();
        for (merge, rank) in list.iter().zip(0..) {
            let text = merge.as_text().ok_or("key tokenizer.ggml.merges must hold strings")?;
            let Some((left, right)) = text.split_once(' ') else {
                continue;
            };
            if let (Some(pair), Some(id)) = (self.id(left).zip(self.id(right)), self.id(&[left, right].concat())) {
                merges.entry(pair).or_insert((rank, id));
            }
        }
        Ok(merges)
    }

    pub fn len(&self) -> usize {
        self.texts.len()
    }

    /// No token stands for more bytes than this.
    pub fn longest(&self) -> usize {
        self.texts.iter().map(|text| text.len()).fold(1, usize::max)
    }

    pub fn text(&self, id: Token) -> &str {
        &self.texts[id as usize]
    }

    pub fn kind(&self, id: Token) -> Kind {
        self.kinds[id as usize]
    }

    pub fn id(&self, text: &str) -> Option<Token> {
        self.ids.get(text).copied()
    }

    pub(super) fn byte_token(&self, byte: u8) -> Option<Token> {
        self.id(&format!("<0x{byte:02X}>"))
    }

    pub fn ends_generation(&self, id: Token) -> bool {
        self.ends.contains(&id)
    }
}
