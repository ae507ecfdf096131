//! SentencePiece's Unigram tokenizer (Kudo, arXiv 1804.10959), which XLM-RoBERTa has. Each token has a log-probability as
//! its score, and the Viterbi algorithm finds the spelling of a text with the highest sum.

use super::{Kind, SPACE_MARK, Token, Vocabulary};
use crate::gguf::Metadata;

/// An unknown character scores this much less than the rarest token.
const UNKNOWN_PENALTY: f64 = 10.0;
/// The longest token that is looked for, and the longest text that the normalizer replaces or inserts. Real ones have at
/// most 16 characters, and a limit keeps a damaged file from making the search slow.
const MAX_PIECE_BYTES: usize = 128;

pub(super) struct Unigram {
    /// The score of each token, by id.
    scores: Vec<f32>,
    unknown: Token,
    unknown_score: f64,
    longest_token: usize,
    character_map: CharacterMap,
    adds_space_prefix: bool,
    removes_extra_whitespace: bool,
}

/// The last token in the best spelling of the text up to some position.
#[derive(Clone, Copy)]
struct Step {
    /// The sum of the scores of that spelling.
    score: f64,
    token: Token,
    /// The position at which the token starts.
    start: usize,
}

impl Unigram {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary, unknown: Token) -> Result<Self, String> {
        let mut scores: Vec<f32> = metadata.required("tokenizer.ggml.scores")?;
        scores.resize(vocabulary.len(), 0.0);
        let ordinary = (0..)
            .zip(&scores)
            .filter(|&(id, _)| vocabulary.kind(id) == Kind::Normal);
        let lowest_score = ordinary.map(|(_, &score)| score).fold(0.0, f32::min);
        let table: Vec<u8> = metadata
            .optional("tokenizer.ggml.precompiled_charsmap")?
            .unwrap_or_default();
        Ok(Self {
            scores,
            unknown,
            unknown_score: f64::from(lowest_score) - UNKNOWN_PENALTY,
            longest_token: vocabulary.longest().min(MAX_PIECE_BYTES),
            character_map: CharacterMap::parse(&table).ok_or("the precompiled_charsmap is damaged")?,
            adds_space_prefix: metadata.optional("tokenizer.ggml.add_space_prefix")?.unwrap_or(false),
            removes_extra_whitespace: metadata
                .optional("tokenizer.ggml.remove_extra_whitespaces")?
                .unwrap_or(false),
        })
    }

    /// Appends the tokens of `text` to `tokens`.
    pub fn encode(&self, text: &str, vocabulary: &Vocabulary, tokens: &mut Vec<Token>) {
        let mut text = self.character_map.normalize(text);
        if self.removes_extra_whitespace {
            text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        }
        if self.adds_space_prefix && !text.is_empty() && !text.starts_with(' ') {
            text.insert(0, ' ');
        }
        let text = text.replace(' ', SPACE_MARK);
        let best = self.best_steps(&text, vocabulary);

        let mut reversed = Vec::new();
        let mut end = text.len();
        while end > 0 {
            let step = best[end].expect("the unknown token reaches the end of every character");
            // A run of unknown characters is one token.
            if step.token != self.unknown || reversed.last() != Some(&self.unknown) {
                reversed.push(step.token);
            }
            end = step.start;
        }
        tokens.extend(reversed.into_iter().rev());
    }

    /// Returns the best step that ends at each byte of `text`.
    fn best_steps(&self, text: &str, vocabulary: &Vocabulary) -> Vec<Option<Step>> {
        let mut best: Vec<Option<Step>> = vec![None; text.len() + 1];
        for (start, character) in text.char_indices() {
            let score_before = best[start].map_or(0.0, |step| step.score);
            let character_end = start + character.len_utf8();
            let candidates = best[character_end..].iter_mut().take(self.longest_token + 1);
            for (end, best_step) in (character_end..).zip(candidates) {
                let id = text.get(start..end).and_then(|piece| vocabulary.id(piece));
                let (token, score) = match id {
                    Some(id) if vocabulary.kind(id) == Kind::Normal => (id, f64::from(self.scores[id as usize])),
                    _ if end == character_end => (self.unknown, self.unknown_score),
                    _ => continue,
                };
                let score = score_before + score;
                if best_step.is_none_or(|other| score > other.score) {
                    *best_step = Some(Step { score, token, start });
                }
            }
        }
        best
    }
}

/// SentencePiece's normalizer, which is usually a form of NFKC. It replaces the longest match at each position.
#[derive(Default)]
struct CharacterMap {
    /// A double-array trie of the texts to replace, in the format of darts-clone. Its values are offsets in `replacements`.
    units: Vec<u32>,
    /// The texts to insert, each followed by a NUL.
    replacements: String,
}

impl CharacterMap {
    /// Parses a `precompiled_charsmap`, which is the size of the trie in bytes, the trie, and the replacements. An empty
    /// one changes nothing.
    fn parse(table: &[u8]) -> Option<Self> {
        if table.is_empty() {
            return Some(Self::default());
        }
        let (trie_bytes, rest) = table.split_first_chunk()?;
        let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*trie_bytes) as usize)?;
        let replacements = String::from_utf8(replacements.into()).ok()?;
        if replacements.split('\0').any(|text| text.len() > MAX_PIECE_BYTES) {
            return None;
        }
        Some(Self {
            units: trie
                .as_chunks()
                .0
                .iter()
                .map(|&unit| u32::from_le_bytes(unit))
                .collect(),
            replacements,
        })
    }

    fn normalize(&self, mut text: &str) -> String {
        let mut normalized = String::with_capacity(text.len());
        while let Some(character) = text.chars().next() {
            let len = character.len_utf8();
            let (len, replacement) = self.longest_match(text).unwrap_or((len, &text[..len]));
            normalized += replacement;
            text = &text[len..];
        }
        normalized
    }

    /// Finds the longest start of `text` that is in the trie, and returns its length and its replacement.
    fn longest_match(&self, text: &str) -> Option<(usize, &str)> {
        // A unit holds the byte that leads to it, a bit that says whether a key ends there, and the offset of its children.
        // A child's index is that offset, XOR the unit's own index, XOR the child's byte. The value is the child for 0.
        const IS_VALUE: u32 = 1 << 31;
        const ENDS_KEY: u32 = 1 << 8;
        let offset = |unit: u32| ((unit >> 10) << ((unit & 1 << 9) >> 6)) as usize;

        let mut children = offset(*self.units.first()?);
        let mut longest = None;
        for (len, byte) in (1..=MAX_PIECE_BYTES).zip(text.bytes()) {
            let index = children ^ usize::from(byte);
            let unit = match self.units.get(index) {
                Some(&unit) if byte != 0 && unit & (IS_VALUE | 0xff) == u32::from(byte) => unit,
                _ => break,
            };
            children = index ^ offset(unit);
            if unit & ENDS_KEY != 0 && text.is_char_boundary(len) {
                longest = Some((len, self.units.get(children)? & !IS_VALUE));
            }
        }
        let (len, start) = longest?;
        Some((len, self.replacements.get(start as usize..)?.split('\0').next()?))
    }
}
