//! WordPiece, BERT's tokenizer. A text is normalized and cut into words and punctuation marks, and each word becomes the
//! longest tokens that spell it from left to right.
//!
//! In GGUF, a token that starts a word begins with `▁`, and one that continues a word has no mark.

use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::{NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

use super::{SPACE_MARK, Token, Vocabulary};
use crate::gguf::Metadata;

/// A word of more characters than this becomes the unknown token.
const MAX_WORD_CHARACTERS: usize = 100;

pub(super) struct WordPiece {
    normalizer: BertNormalizer,
    unknown: Token,
}

impl WordPiece {
    pub fn new(metadata: &Metadata, unknown: Token) -> Result<Self, String> {
        let lowercase = metadata
            .optional("tokenizer.ggml.normalizer.lowercase")?
            .unwrap_or(true);
        let strip_accents = metadata.optional("tokenizer.ggml.normalizer.strip_accents")?;
        let (clean_text, handle_chinese_chars) = (true, true);
        Ok(Self {
            normalizer: BertNormalizer::new(clean_text, handle_chinese_chars, strip_accents, lowercase),
            unknown,
        })
    }

    /// Appends the tokens of `text` to `tokens`.
    pub fn encode(&self, text: &str, vocabulary: &Vocabulary, tokens: &mut Vec<Token>) {
        for piece in text.split([' ', '\t', '\n', '\r']) {
            if piece.bytes().all(|byte| byte.is_ascii_graphic()) {
                self.encode_ascii(piece, vocabulary, tokens);
                continue;
            }
            let mut normalized = NormalizedString::from(piece);
            self.normalizer
                .normalize(&mut normalized)
                .expect("this normalizer never fails");
            let mut words = PreTokenizedString::from(normalized);
            BertPreTokenizer
                .pre_tokenize(&mut words)
                .expect("this pre-tokenizer never fails");
            for (word, ..) in words.get_splits(OffsetReferential::Normalized, OffsetType::None) {
                self.encode_word(word, vocabulary, tokens);
            }
        }
    }

    /// Encodes visible ASCII characters. They need no tables, and the library tracks offsets that make it much slower.
    fn encode_ascii(&self, piece: &str, vocabulary: &Vocabulary, tokens: &mut Vec<Token>) {
        let mut piece = piece.to_owned();
        if self.normalizer.lowercase {
            piece.make_ascii_lowercase();
        }
        for part in piece.split_inclusive(|c: char| c.is_ascii_punctuation()) {
            let word = part.trim_end_matches(|c: char| c.is_ascii_punctuation());
            self.encode_word(word, vocabulary, tokens);
            self.encode_word(&part[word.len()..], vocabulary, tokens);
        }
    }

    /// Encodes one word. If any part of it cannot be spelled, the whole word becomes the unknown token.
    fn encode_word(&self, word: &str, vocabulary: &Vocabulary, tokens: &mut Vec<Token>) {
        if word.is_empty() {
            return;
        }
        if word.chars().count() > MAX_WORD_CHARACTERS {
            return tokens.push(self.unknown);
        }
        let marked = format!("{SPACE_MARK}{word}");
        let first_token = tokens.len();
        let mut start = 0;
        while start < marked.len() {
            // The mark is never a token by itself.
            let shortest_end = start.max(SPACE_MARK.len()) + 1;
            let mut ends = (shortest_end..=marked.len()).rev();
            let Some((id, end)) = ends.find_map(|end| Some((vocabulary.id(marked.get(start..end)?)?, end))) else {
                tokens.truncate(first_token);
                return tokens.push(self.unknown);
            };
            tokens.push(id);
            start = end;
        }
    }
}
