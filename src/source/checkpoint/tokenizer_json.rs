//! Parses tokenizer.json, the file format of Hugging Face's `tokenizers` library, as far as conversion needs it.
//!
//! The file describes a pipeline: a normalizer changes the text, a pre-tokenizer splits it into words, a model (which
//! must be BPE) turns each word into tokens, and a post-processor adds tokens such as BOS. GGUF has no such pipeline,
//! so the methods here work out the few settings that it does have. Tokens borrow from the file's text to save memory.

use std::borrow::{Borrow, Cow};

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::sentencepiece::SentencePiece;
use super::special_tokens::AddsBosEos;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Problem, Refusal};
use crate::common::setting::Setting;
use crate::common::text::{self, MAX_JSON_VALUES};
use crate::tokenizer::Token;
use crate::tokenizer::pre_tokenizer::{DIGIT, GPT2, QWEN2, Rule};

/// The limit on the JSON values in the whole file. Tokens and merges take less memory than other values, so it is
/// higher than for other files. Gemma's come to 1.8 million.
const MAX_VALUES_WITH_TOKENS: usize = 3 * MAX_JSON_VALUES;

/// The text of a token. It borrows from the file, unless it has a JSON escape in it.
#[derive(Deserialize, PartialEq, Eq, Hash)]
pub(super) struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Text<'_> {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Text<'_> {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// A BPE merge, which joins two tokens into one.
#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Merge<'a> {
    /// Older files write both tokens in one string, with a space between them.
    Joined(#[serde(borrow)] Text<'a>),
    Pair(#[serde(borrow)] Text<'a>, #[serde(borrow)] Text<'a>),
}

impl Merge<'_> {
    /// Returns the left and the right token.
    pub fn pair(&self) -> (&str, &str) {
        match self {
            Self::Joined(both) => both.as_str().split_once(' ').unwrap_or((both.as_str(), "")),
            Self::Pair(left, right) => (left.as_str(), right.as_str()),
        }
    }
}

/// The member `model` of a BPE tokenizer.
#[derive(Deserialize)]
pub(super) struct Model<'a> {
    /// The id of each token, not counting added tokens.
    #[serde(borrow)]
    pub vocab: FxHashMap<Text<'a>, Token>,
    /// The merges, from the highest priority to the lowest.
    #[serde(borrow)]
    pub merges: Vec<Merge<'a>>,
    /// Whether a character that is not in the vocabulary becomes byte tokens such as `<0x0A>`.
    #[serde(default)]
    pub byte_fallback: bool,
    /// Whether a word that is itself a token is taken whole, without running the merges.
    #[serde(default)]
    pub ignore_merges: bool,
    pub unk_token: Option<String>,
    /// A marker on tokens that continue a word. GGUF cannot express it.
    pub continuing_subword_prefix: Option<String>,
    /// A marker on tokens that end a word. GGUF cannot express it.
    pub end_of_word_suffix: Option<String>,
}

/// A tokenizer.json of which only the member `model` is parsed, as an `M`.
#[derive(Deserialize)]
struct OnlyModel<M> {
    model: M,
}

/// The member of a model that names its algorithm, such as "BPE" or "Unigram".
#[derive(Deserialize)]
struct ModelType {
    r#type: String,
}

/// A parsed tokenizer.json. The stages other than the model are kept as plain JSON, which is null for one that is
/// absent.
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

impl<'a> TokenizerJson<'a> {
    /// Parses the text of a tokenizer.json, after checking that this will not take too much memory.
    pub fn parse(text: &'a str) -> Result<Self, String> {
        check_value_count(text)?;
        serde_json::from_str(text).map_err(|error| describe_parse_error(text, &error))
    }

    /// Looks a token up in the model's vocabulary, which does not include the added tokens.
    pub fn vocab_id(&self, text: &str) -> Option<Token> {
        self.model.vocab.get(text).copied()
    }

    /// Whether every token here, apart from the added ones, is the piece with the same id in `model`.
    pub fn has_same_tokens_as(&self, model: &SentencePiece) -> bool {
        let added: FxHashSet<&str> = self
            .added_tokens
            .iter()
            .filter_map(|token| token["content"].as_str())
            .collect();
        self.model.vocab.iter().all(|(text, &id)| {
            let piece = model.pieces.get(id as usize);
            piece.is_some_and(|piece| piece.text == text.as_str()) || added.contains(text.as_str())
        })
    }

    pub fn normalizer_steps(&self) -> Vec<&Json> {
        flatten_steps(&self.normalizer, "normalizers")
    }

    pub fn pre_tokenizer_steps(&self) -> Vec<&Json> {
        flatten_steps(&self.pre_tokenizer, "pretokenizers")
    }

    fn post_processor_steps(&self) -> Vec<&Json> {
        flatten_steps(&self.post_processor, "processors")
    }

    /// Whether the tokens are made of characters, with byte tokens as a fallback, as in SentencePiece. Otherwise they
    /// are made of bytes, as in GPT-2.
    pub fn is_sentencepiece_style(&self) -> bool {
        let is_byte_level = |step: &&Json| step["type"] == "ByteLevel";
        self.model.byte_fallback && !self.pre_tokenizer_steps().iter().any(is_byte_level)
    }

    /// Whether a tokenizer in SentencePiece's style puts a space before a text.
    pub fn adds_prefix_space(&self) -> bool {
        let mut steps = self.normalizer_steps().into_iter().chain(self.pre_tokenizer_steps());
        steps
            .any(|step| step["type"] == "Prepend" || (step["type"] == "Metaspace" && step["prepend_scheme"] != "never"))
    }

    /// Returns whether the post-processor puts a special token before a text and after it, or `None` if it does not
    /// say.
    pub fn adds_bos_eos(&self) -> Option<AddsBosEos> {
        let steps = self.post_processor_steps();
        // A `TemplateProcessing` step has, as `single`, the template for one text: special tokens around a `Sequence`.
        if let Some((step, template)) = steps.iter().find_map(|step| Some((step, step["single"].as_array()?))) {
            let last_name = template.last().and_then(|item| item["SpecialToken"]["id"].as_str());
            let last_id = last_name.and_then(|name| step["special_tokens"][name]["ids"][0].as_u64());
            let is_special_token = |item: &Json| item.get("SpecialToken").is_some();
            return Some(AddsBosEos {
                bos: template.first().is_some_and(is_special_token),
                eos: template.last().is_some_and(is_special_token),
                eos_id: last_id.and_then(|id| id.try_into().ok()),
            });
        }
        if steps.iter().any(|step| step["type"] == "ByteLevel") {
            return Some(AddsBosEos {
                bos: false,
                eos: false,
                eos_id: None,
            });
        }
        None
    }

    /// Returns the first few ids that the post-processor puts before a text.
    pub fn leading_ids(&self) -> Vec<Token> {
        /// GGUF can put only one token there, so this many are enough to show a difference.
        const MAX_IDS: usize = 3;

        for step in self.post_processor_steps() {
            let Some(template) = step["single"].as_array() else {
                continue;
            };
            // The template names each special token, and `special_tokens` gives the ids for each name.
            let names = template.iter().map_while(|item| item["SpecialToken"]["id"].as_str());
            let id_lists = names.filter_map(|name| step["special_tokens"][name]["ids"].as_array());
            let ids = id_lists.flatten().take(MAX_IDS);
            return ids.filter_map(|id| id.as_u64()?.try_into().ok()).collect();
        }
        Vec::new()
    }

    /// Finds the pre-tokenizer of llama.cpp that splits a text as this one does. If several do, one of the `preferred`
    /// names is chosen.
    ///
    /// It is recognized by its regular expressions, so a new vocabulary with a known rule needs no new code.
    pub fn recognize_pre_tokenizer(&self, preferred: &[&str]) -> Result<&'static Rule, Problem> {
        if let Some(patterns) = self.split_patterns()
            && let Some(rule) = Rule::with_patterns(&patterns, preferred)
        {
            return Ok(rule);
        }
        let problem = format!(
            "the pre-tokenizer is not one that ggmill knows: {:.2000}. If one of {} cuts the same way, name it with ",
            self.pre_tokenizer.to_string(),
            Rule::all_names(),
        );
        let message = diagnostic![problem, Setting::PreTokenizer];
        Err(Problem::Refused(Refusal::UnknownPreTokenizer, message))
    }

    /// Returns the regular expressions that the pre-tokenizer splits by, in order. It returns `None` if there is a step
    /// that cannot be expressed as one.
    fn split_patterns(&self) -> Option<Vec<String>> {
        let mut patterns = Vec::new();
        for step in self.pre_tokenizer_steps() {
            let pattern = match step["type"].as_str()? {
                // This step only maps bytes to characters, and does not split.
                "ByteLevel" if step["use_regex"] == false => continue,
                "ByteLevel" => GPT2,
                "Digits" if step["individual_digits"] == true => DIGIT,
                "Split" => step["pattern"]["Regex"].as_str()?,
                _ => return None,
            };
            patterns.push(pattern.to_owned());
        }
        Some(patterns)
    }
}

/// Lists the steps of a stage of the pipeline. A stage is null, one step, or a `Sequence` that has further stages in
/// its member `sequence_key`.
pub(super) fn flatten_steps<'a>(stage: &'a Json, sequence_key: &str) -> Vec<&'a Json> {
    if let Some(sequence) = stage[sequence_key].as_array() {
        sequence
            .iter()
            .flat_map(|inner| flatten_steps(inner, sequence_key))
            .collect()
    } else if stage.is_null() {
        Vec::new()
    } else {
        vec![stage]
    }
}

/// Refuses a file with so many JSON values that parsing it would take too much memory. Only the model's tokens and
/// merges may go beyond the usual limit.
fn check_value_count(json: &str) -> Result<(), String> {
    let Err(too_many_values) = text::check_json_values(json.as_bytes(), MAX_JSON_VALUES) else {
        return Ok(());
    };
    text::check_json_values(json.as_bytes(), MAX_VALUES_WITH_TOKENS)?;
    let OnlyModel::<Model> { model } =
        serde_json::from_str(json).map_err(|error| describe_parse_error(json, &error))?;
    // A merge that is written as a pair is three values: the list and its two strings.
    let pairs = model.merges.iter().filter(|merge| matches!(merge, Merge::Pair(..)));
    let values_in_model = model.vocab.len() + model.merges.len() + 2 * pairs.count();
    if text::check_json_values(json.as_bytes(), MAX_JSON_VALUES + values_in_model).is_err() {
        return Err(format!("{too_many_values} beside its tokens and merges"));
    }
    Ok(())
}

/// Explains why `json` did not parse. The usual cause is a model other than BPE, whose members have other types.
fn describe_parse_error(json: &str, error: &serde_json::Error) -> String {
    match serde_json::from_str::<OnlyModel<ModelType>>(json) {
        Ok(OnlyModel { model }) if model.r#type != "BPE" => {
            format!("it is a {:.20} tokenizer, and this family's are BPE", model.r#type)
        }
        _ => format!("not a BPE tokenizer in valid JSON: {:.300}", error.to_string()),
    }
}

/// Builds the text of the tokenizer.json that transformers would make from the texts of vocab.json and merges.txt.
///
/// Those files do not say how a text is normalized and split. That depends on the tokenizer's `class` in transformers.
pub(super) fn from_vocab_and_merges(vocab: &str, merges: &str, class: Option<&str>) -> Result<String, String> {
    let merge_lines = merges
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with("#version"));
    if merge_lines.clone().count() > MAX_JSON_VALUES {
        return Err(text::too_many_values(MAX_JSON_VALUES));
    }
    let byte_level = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex});
    let (normalizer, pre_tokenizer) = match class {
        Some("GPT2Tokenizer") => (Json::Null, byte_level(true)),
        Some("Qwen2Tokenizer") => {
            let split = json!({"type": "Split", "pattern": {"Regex": QWEN2}, "behavior": "Isolated", "invert": false});
            let sequence = json!({"type": "Sequence", "pretokenizers": [split, byte_level(false)]});
            (json!({"type": "NFC"}), sequence)
        }
        // No rule matches this stand-in, so the user gets an error that shows the class.
        _ => (Json::Null, json!({"tokenizer_class": class})),
    };
    let merges = json!(merge_lines.collect::<Vec<_>>());
    let model = format!(r#"{{"vocab": {vocab}, "merges": {merges}}}"#);
    Ok(format!(
        r#"{{"model": {model}, "normalizer": {normalizer}, "pre_tokenizer": {pre_tokenizer}}}"#
    ))
}
