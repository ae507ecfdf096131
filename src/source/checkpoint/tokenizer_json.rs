//! What conversion needs of tokenizer.json. Tokens borrow from the file's text, which keeps a large one small in memory.

use std::borrow::Cow;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::sentencepiece::SentencePiece;

use crate::common::diagnostic::diagnostic;
use crate::common::error::{Problem, Refusal};
use crate::common::setting::Setting;
use crate::common::text::{self, MAX_JSON_VALUES};
use crate::tokenizer::Token;
use crate::tokenizer::pre_tokenizer::{DIGIT, GPT2, QWEN2, Rule};

/// Tokens and merges take less memory than other JSON values, so there may be more of them. Gemma's come to 1.8 million.
const MAX_VALUES: usize = 3 * MAX_JSON_VALUES;

#[derive(Deserialize, PartialEq, Eq, Hash)]
pub(super) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl std::borrow::Borrow<str> for Text<'_> {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// Older files write a merge as one string with a space in it.
#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Merge<'a> {
    Joined(#[serde(borrow)] Text<'a>),
    Pair(#[serde(borrow)] Text<'a>, #[serde(borrow)] Text<'a>),
}

impl Merge<'_> {
    pub fn parts(&self) -> (&str, &str) {
        match self {
            Self::Joined(both) => both.0.split_once(' ').unwrap_or((&both.0, "")),
            Self::Pair(left, right) => (&left.0, &right.0),
        }
    }
}

#[derive(Deserialize)]
pub(super) struct Model<'a> {
    #[serde(borrow)]
    pub vocab: FxHashMap<Text<'a>, Token>,
    #[serde(borrow)]
    pub merges: Vec<Merge<'a>>,
    #[serde(default)]
    pub byte_fallback: bool,
    #[serde(default)]
    pub ignore_merges: bool,
    pub unk_token: Option<String>,
    pub continuing_subword_prefix: Option<String>,
    pub end_of_word_suffix: Option<String>,
}

/// A tokenizer.json of which all but the model is skipped.
#[derive(Deserialize)]
struct OnlyModel<M> {
    model: M,
}

#[derive(Deserialize)]
struct ModelType {
    r#type: String,
}

#[derive(Deserialize)]
pub(super) struct TokenizerJson<'a> {
    #[serde(borrow)]
    pub model: Model<'a>,
    #[serde(default)]
    pub added_tokens: Vec<Json>,
    #[serde(default)]
    pub normalizer: Json,
    #[serde(default)]
    pub pre_tokenizer: Json,
    #[serde(default)]
    pub post_processor: Json,
}

/// The steps of a pipeline stage, with any nesting of sequences undone.
fn steps<'a>(stage: &'a Json, list: &str) -> Vec<&'a Json> {
    match stage[list].as_array() {
        Some(inner) => inner.iter().flat_map(|step| steps(step, list)).collect(),
        None => [stage].into_iter().filter(|step| !step.is_null()).collect(),
    }
}

/// The tokenizer.json that transformers makes of the text of vocab.json and merges.txt. These say nothing of how a text
/// is cut, which only the tokenizer's `class` knows.
pub(super) fn assemble(vocabulary: &str, merges: &str, class: Option<&str>) -> Result<String, String> {
    let merges = merges
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with("#version"));
    if merges.clone().count() > MAX_JSON_VALUES {
        return Err(text::too_many_values(MAX_JSON_VALUES));
    }
    let mut normalizer = Json::Null;
    let bytes = |use_regex| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex});
    let pre_tokenizer = match class {
        Some("GPT2Tokenizer") => bytes(true),
        Some("Qwen2Tokenizer") => {
            normalizer = json!({"type": "NFC"});
            let split = json!({"type": "Split", "pattern": {"Regex": QWEN2}, "behavior": "Isolated", "invert": false});
            json!({"type": "Sequence", "pretokenizers": [split, bytes(false)]})
        }
        _ => json!({"tokenizer_class": class}),
    };
    let merges = json!(merges.collect::<Vec<_>>());
    let model = format!(r#"{{"vocab": {vocabulary}, "merges": {merges}}}"#);
    Ok(format!(
        r#"{{"model": {model}, "normalizer": {normalizer}, "pre_tokenizer": {pre_tokenizer}}}"#
    ))
}

impl<'a> TokenizerJson<'a> {
    /// In the vocabulary proper.
    pub fn id(&self, text: &str) -> Option<Token> {
        self.model.vocab.get(text).copied()
    }

    /// Whether all its tokens but the added ones are the model's pieces.
    pub fn is_made_from(&self, model: &SentencePiece) -> bool {
        let added = FxHashSet::from_iter(self.added_tokens.iter().filter_map(|token| token["content"].as_str()));
        let is_piece = |text: &str, id: Token| model.pieces.get(id as usize).is_some_and(|piece| piece.text == text);
        self.model
            .vocab
            .iter()
            .all(|(text, &id)| is_piece(&text.0, id) || added.contains(&*text.0))
    }

    pub fn parse(text: &'a str) -> Result<Self, String> {
        let explain = |error| match serde_json::from_str::<OnlyModel<ModelType>>(text) {
            Ok(OnlyModel { model }) if model.r#type != "BPE" => {
                format!("it is a {:.20} tokenizer, and this family's are BPE", model.r#type)
            }
            _ => format!("not a BPE tokenizer in valid JSON: {:.300}", format!("{error}")),
        };
        if let Err(too_many) = text::check_json_values(text.as_bytes(), MAX_JSON_VALUES) {
            // Only the model's tokens and merges may go beyond the usual limit.
            text::check_json_values(text.as_bytes(), MAX_VALUES)?;
            let OnlyModel::<Model> { model } = serde_json::from_str(text).map_err(explain)?;
            let pairs = model.merges.iter().filter(|merge| matches!(merge, Merge::Pair(..)));
            let in_model = model.vocab.len() + model.merges.len() + 2 * pairs.count();
            if text::check_json_values(text.as_bytes(), MAX_JSON_VALUES + in_model).is_err() {
                return Err(format!("{too_many} beside its tokens and merges"));
            }
        }
        serde_json::from_str(text).map_err(explain)
    }

    pub fn normalizers(&self) -> Vec<&Json> {
        steps(&self.normalizer, "normalizers")
    }

    pub fn pre_tokenizers(&self) -> Vec<&Json> {
        steps(&self.pre_tokenizer, "pretokenizers")
    }

    /// Whether its tokens are characters with SentencePiece's byte tokens for the rest, as opposed to GPT-2's bytes.
    pub fn has_byte_tokens(&self) -> bool {
        self.model.byte_fallback && !self.pre_tokenizers().iter().any(|step| step["type"] == "ByteLevel")
    }

    /// The ids that the post-processor puts before a text.
    pub fn leading_ids(&self) -> Vec<Token> {
        let steps = steps(&self.post_processor, "processors");
        let Some(step) = steps.iter().find(|step| step["single"].is_array()) else {
            return Vec::new();
        };
        let template = step["single"].as_array().into_iter().flatten();
        let names = template.map_while(|item| item["SpecialToken"]["id"].as_str());
        let ids = names.flat_map(|name| step["special_tokens"][name]["ids"].as_array().into_iter().flatten());
        // GGUF can hold one, so a few are enough to show a difference.
        ids.take(3).filter_map(|id| id.as_u64()?.try_into().ok()).collect()
    }

    /// Recognises the pre-tokenizer by how it cuts, so that a new vocabulary with a known rule needs no new code.
    pub fn pre_tokenizer(&self, preferred: &[&str]) -> Result<&'static Rule, Problem> {
        let pattern_of = |step: &Json| match step["type"].as_str() {
            Some("ByteLevel") if step["use_regex"] == false => Some(None),
            Some("ByteLevel") => Some(Some(GPT2.to_owned())),
            Some("Digits") if step["individual_digits"] == true => Some(Some(DIGIT.to_owned())),
            Some("Split") => step["pattern"]["Regex"]
                .as_str()
                .map(|pattern| Some(pattern.to_owned())),
            _ => None,
        };
        let patterns: Option<Vec<_>> = self.pre_tokenizers().into_iter().map(pattern_of).collect();
        let rule = patterns
            .and_then(|patterns| Rule::with_patterns(&patterns.into_iter().flatten().collect::<Vec<_>>(), preferred));
        rule.ok_or_else(|| {
            let problem = format!(
                "the pre-tokenizer is not one that ggmill knows: {:.2000}. If one of {} cuts the same way, name it with ",
                self.pre_tokenizer.to_string(),
                Rule::all_names(),
            );
            Problem::Refused(Refusal::UnknownPreTokenizer, diagnostic![problem, Setting::PreTokenizer])
        })
    }

    /// Whether the post-processor puts a special token before a text, and one after it. `None` where it is silent.
    pub fn frames_text(&self) -> Option<(bool, bool)> {
        let steps = steps(&self.post_processor, "processors");
        let is_special = |item: Option<&Json>| item.is_some_and(|item| item.get("SpecialToken").is_some());
        match steps.iter().find_map(|step| step["single"].as_array()) {
            Some(template) => Some((is_special(template.first()), is_special(template.last()))),
            None => steps
                .iter()
                .any(|step| step["type"] == "ByteLevel")
                .then_some((false, false)),
        }
    }

    /// For a vocabulary in SentencePiece's style: whether a text gets a space in front.
    pub fn prefixes_space(&self) -> bool {
        let prepends = |step: &&Json| {
            step["type"] == "Prepend" || (step["type"] == "Metaspace" && step["prepend_scheme"] != "never")
        };
        self.normalizers().iter().chain(&self.pre_tokenizers()).any(prepends)
    }
}
