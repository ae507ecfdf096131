//! Text to token ids and back, from the vocabulary in a model's metadata, with llama.cpp's results.

pub(crate) mod alphabet;
mod merge;
pub(crate) mod phi3;
pub(crate) mod pre_tokenizer;

#[cfg(test)]
pub(crate) mod tests;
mod vocabulary;

use rustc_hash::FxHashMap;

use crate::gguf::Metadata;
use merge::Merger;
use pre_tokenizer::PreTokenizer;

pub(crate) use vocabulary::{END_TEXTS, Kind, Vocabulary, token_key};

pub(crate) type Token = u32;

/// What SentencePiece writes for a space.
const SPACE_MARK: &str = "▁";
/// Brackets a token id that stands for that token's spelling as plain text. It is a Unicode noncharacter.
const SHIELD: char = '\u{fdd0}';

/// What to make of text that spells a control token.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Controls {
    AsText,
    AsTokens,
}

/// The rank of each pair of tokens that merge, and the token that they make.
type Merges = FxHashMap<(Token, Token), (u32, Token)>;

/// The scheme that a file names, before its tables are read.
enum Named {
    SentencePiece,
    BytePairs(&'static pre_tokenizer::Rule),
    CharacterPairs,
}

impl Named {
    /// The outer error is a damaged key; the inner one, a name that ggmill does not know.
    fn read(metadata: &Metadata) -> Result<Result<Self, String>, String> {
        Ok(match metadata.required::<String>("tokenizer.ggml.model")?.as_str() {
            "llama" => Ok(Self::SentencePiece),
            "gpt2" => {
                let pre_tokenizer: Option<String> = metadata.optional("tokenizer.ggml.pre")?;
                pre_tokenizer::Rule::named(pre_tokenizer.as_deref().unwrap_or("default")).map(Self::BytePairs)
            }
            "gemma4" => Ok(Self::CharacterPairs),
            other => Err(format!(
                "the tokenizer model {other:?} is not supported; ggmill has llama, gpt2 and gemma4"
            )),
        })
    }
}

enum Scheme {
    /// Joins the neighbours whose union has the best score.
    SentencePiece { scores: Vec<f32>, space_prefix: bool },
    /// Joins by rank, over GPT-2's alphabet of bytes.
    BytePairs {
        merges: Merges,
        pre_tokenizer: PreTokenizer,
    },
    /// Joins by rank, over characters, with SentencePiece's spaces and byte tokens.
    CharacterPairs {
        merges: Merges,
        pre_tokenizer: PreTokenizer,
    },
}

pub(crate) struct Tokenizer {
    pub vocabulary: Vocabulary,
    scheme: Scheme,
    /// The tokens that are cut out of a text before anything else, longest first.
    specials: Vec<Token>,
    /// Whether most of those take up the white space after them.
    is_phi3: bool,
}

enum Fragment<'a> {
    Text(&'a str),
    Special(Token),
}

impl Tokenizer {
    pub fn new(metadata: &Metadata) -> Result<Self, String> {
        let mut vocabulary = Vocabulary::read(metadata)?;
        let scheme = match Named::read(metadata)?? {
            Named::SentencePiece => {
                let mut scores: Vec<f32> = metadata.optional("tokenizer.ggml.scores")?.unwrap_or_default();
                scores.resize(vocabulary.len(), 0.0);
                vocabulary.adds_bos.get_or_insert(true);
                vocabulary.bos = vocabulary.bos.or(Some(1).filter(|_| vocabulary.len() > 1));
                let space_prefix = metadata.optional("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
                Scheme::SentencePiece { scores, space_prefix }
            }
            Named::BytePairs(rule) => {
                vocabulary.adds_bos.get_or_insert(rule.adds_bos);
                Scheme::BytePairs {
                    merges: vocabulary.read_merges(metadata)?,
                    pre_tokenizer: PreTokenizer::new(rule),
                }
            }
            Named::CharacterPairs => {
                vocabulary.adds_bos = Some(true);
                Scheme::CharacterPairs {
                    merges: vocabulary.read_merges(metadata)?,
                    pre_tokenizer: PreTokenizer::new(&pre_tokenizer::LINES),
                }
            }
        };
        let mut specials: Vec<_> = (0..vocabulary.len() as Token)
            .filter(|&id| matches!(vocabulary.kind(id), Kind::Control | Kind::Unknown | Kind::UserDefined))
            .filter(|&id| !vocabulary.text(id).is_empty())
            .collect();
        specials.sort_by_key(|&id| std::cmp::Reverse(vocabulary.text(id).len()));
        Ok(Self {
            is_phi3: phi3::fits(&vocabulary) && phi3::is_named(metadata),
            vocabulary,
            scheme,
            specials,
        })
    }

    /// Why a vocabulary that may well be sound cannot be used here, if that is so.
    pub fn unsupported(metadata: &Metadata) -> Option<String> {
        Named::read(metadata).ok()?.err()
    }

    /// The token that a text begins with, if the vocabulary asks for one.
    pub fn leading_token(&self) -> Option<Token> {
        self.vocabulary.bos.filter(|_| self.vocabulary.adds_bos == Some(true))
    }

    /// The token that `text` always becomes, whatever stands beside it.
    pub fn special(&self, text: &str) -> Option<Token> {
        self.vocabulary.id(text).filter(|id| self.specials.contains(id))
    }

    /// A whole text: [`Self::encode`] after the leading token, which is never doubled.
    pub fn encode_from_start(&self, text: &str, controls: Controls) -> Vec<Token> {
        let mut tokens = self.encode(text, controls);
        if let Some(leading) = self.leading_token().filter(|leading| tokens.first() != Some(leading)) {
            tokens.insert(0, leading);
        }
        tokens
    }

    pub fn encode(&self, text: &str, controls: Controls) -> Vec<Token> {
        let mut tokens = Vec::new();
        let mut merger = Merger::default();
        let mut fragments = self.cut_out_specials(text, controls);
        if self.is_phi3 {
            self.trim_after_specials(&mut fragments);
        }
        for fragment in fragments {
            match fragment {
                Fragment::Text("") => {}
                Fragment::Special(id) => tokens.push(id),
                Fragment::Text(text) if controls == Controls::AsText => {
                    self.encode_plain(text, &mut merger, &mut tokens)
                }
                Fragment::Text(text) => self.encode_plain(&self.unshield(text), &mut merger, &mut tokens),
            }
        }
        tokens
    }

    fn trim_after_specials(&self, fragments: &mut [Fragment]) {
        for index in 1..fragments.len() {
            if let [Fragment::Special(id), Fragment::Text(text)] = &mut fragments[index - 1..=index]
                && !phi3::KEEP_SPACE.contains(&self.vocabulary.text(*id))
            {
                *text = text.trim_start_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']);
            }
        }
    }

    /// Marks the control tokens that `text` spells, so that they stay text even under [`Controls::AsTokens`].
    pub fn shield(&self, text: &str) -> String {
        let text = text.replace(SHIELD, "\u{fffd}");
        let may_be_typed = |id: Token| {
            self.vocabulary.kind(id) == Kind::UserDefined
                && !vocabulary::HARMONY_MARKS.contains(&self.vocabulary.text(id))
        };
        let shielded = |fragment| match fragment {
            Fragment::Text(text) => text.to_owned(),
            Fragment::Special(id) if may_be_typed(id) => self.vocabulary.text(id).to_owned(),
            Fragment::Special(id) => format!("{SHIELD}{id}{SHIELD}"),
        };
        self.cut_out_specials(&text, Controls::AsTokens)
            .into_iter()
            .map(shielded)
            .collect()
    }

    fn unshield(&self, text: &str) -> String {
        let known = |id: &Token| (*id as usize) < self.vocabulary.len();
        let restore = |(index, part): (usize, &str)| match part.parse().ok().filter(known) {
            Some(id) if index % 2 == 1 => self.vocabulary.text(id).to_owned(),
            _ => part.to_owned(),
        };
        text.split(SHIELD).enumerate().map(restore).collect()
    }

    fn cut_out_specials<'a>(&self, text: &'a str, controls: Controls) -> Vec<Fragment<'a>> {
        let mut fragments = vec![Fragment::Text(text)];
        for &id in &self.specials {
            let spelling = self.vocabulary.text(id);
            if (controls == Controls::AsText && self.vocabulary.kind(id) != Kind::UserDefined)
                || !text.contains(spelling)
            {
                continue;
            }
            for fragment in std::mem::take(&mut fragments) {
                let Fragment::Text(text) = fragment else {
                    fragments.push(fragment);
                    continue;
                };
                fragments.extend(
                    text.split(spelling)
                        .flat_map(|part| [Fragment::Special(id), Fragment::Text(part)])
                        .skip(1),
                );
            }
        }
        fragments.retain(|fragment| !matches!(fragment, Fragment::Text("")));
        fragments
    }

    fn encode_plain(&self, text: &str, merger: &mut Merger, tokens: &mut Vec<Token>) {
        let vocabulary = &self.vocabulary;
        let mut by_rank = |piece: &str, merges: &Merges, whole_first: bool| match vocabulary.id(piece) {
            Some(id) if whole_first => tokens.push(id),
            _ => merger.merge(
                piece,
                vocabulary,
                |left, right, _| merges.get(&(left?, right?)).copied(),
                tokens,
            ),
        };
        match &self.scheme {
            Scheme::BytePairs { merges, pre_tokenizer } => {
                for piece in pre_tokenizer.split(text) {
                    by_rank(
                        &alphabet::spell(piece.as_bytes()),
                        merges,
                        pre_tokenizer.whole_piece_first,
                    );
                }
            }
            Scheme::CharacterPairs { merges, pre_tokenizer } => {
                for piece in pre_tokenizer.split(&text.replace(' ', SPACE_MARK)) {
                    by_rank(piece, merges, piece.starts_with('\n'));
                }
            }
            Scheme::SentencePiece { scores, space_prefix } => {
                let marked = format!("{}{text}", if *space_prefix { " " } else { "" }).replace(' ', SPACE_MARK);
                // Plain text never adds up to a control token.
                let ordinary = |union: &str| vocabulary.id(union).filter(|&id| vocabulary.kind(id) != Kind::Control);
                let join =
                    |_, _, union: &str| ordinary(union).map(|id| (merge::rank_of_score(scores[id as usize]), id));
                merger.merge(&marked, vocabulary, join, tokens);
            }
        }
    }

    /// [`Self::piece`], but with the text of a control token.
    pub fn spelling(&self, id: Token) -> Vec<u8> {
        match self.vocabulary.kind(id) {
            Kind::Control | Kind::Unknown => self.vocabulary.text(id).into(),
            _ => self.piece(id),
        }
    }

    /// The text of `tokens`, control tokens included.
    pub fn spell(&self, tokens: &[Token]) -> String {
        String::from_utf8_lossy(&Vec::from_iter(tokens.iter().flat_map(|&id| self.spelling(id)))).into()
    }

    /// The bytes that a token stands for in a text; none for a control token. They may end in mid-character.
    pub fn piece(&self, id: Token) -> Vec<u8> {
        let text = self.vocabulary.text(id);
        match (self.vocabulary.kind(id), &self.scheme) {
            (Kind::Control | Kind::Unknown | Kind::Unused, _) => Vec::new(),
            (Kind::UserDefined, _) => text.into(),
            (Kind::Byte, _) => vocabulary::byte_of_token(text).into_iter().collect(),
            (Kind::Normal, Scheme::BytePairs { .. }) => alphabet::read(text),
            (Kind::Normal, _) => text.replace(SPACE_MARK, " ").into(),
        }
    }
}
