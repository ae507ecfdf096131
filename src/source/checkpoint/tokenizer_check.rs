//! Checks that a converted GGUF vocabulary gives the same token ids as the checkpoint's own tokenizer.
//!
//! GGUF has no normalizer and only a few pre-tokenizers, so a conversion can silently change the ids. To find out,
//! [`Reference::new`] runs tokenizer.json on sample texts with Hugging Face's `tokenizers` library, and
//! [`Reference::compare`] runs the converted tokenizer on the same texts. A difference on plain English is an error,
//! and any other is a note. In this file, "the original" is the checkpoint's tokenizer.

use std::path::Path;

use indexmap::IndexSet;
use rustc_hash::FxHashMap;
use serde_json::{Map, Value as Json, json};
use tokenizers::normalizers::Precompiled;
use tokenizers::{NormalizedString, Normalizer, NormalizerWrapper};

use super::added_tokens::AddedToken;
use super::tokenizer_json::TokenizerJson;
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::tokenizer::{Controls, Token, Tokenizer, alphabet};

// These kinds of text get special handling. Each kind is the phrase that the user is shown.
const PLAIN_ENGLISH: &str = "plain English";
const BESIDE_SPECIAL_TOKEN: &str = "text right beside a special token";
const COMBINING_ACCENTS: &str = "text with combining accents";
const COMPATIBILITY_CHARACTERS: &str = "text with ligatures or full-width letters";

/// Each kind of text that is checked, with a sample of it. The sample for [`BESIDE_SPECIAL_TOKEN`] depends on the
/// tokenizer.
const SAMPLE_TEXTS: &[(&str, &str)] = &[
    (
        PLAIN_ENGLISH,
        "The quick brown fox doesn't jump; it's 12345.678 km away, I'LL SAY!\nWhy? \"A well-known (lazy) dog: Zed.\"",
    ),
    (
        "accented, Greek or Cyrillic text",
        "Déjà vu: naïve café, Größe, señor, Ελληνικά, русский язык",
    ),
    ("East Asian text or emoji", "日本語のテキスト 中文 한국어 🙂🚀"),
    (
        "runs of white space, as in code",
        "\ta  b   c\t\td \n\n  e\r\n    return x[0]+=1;\n",
    ),
    (COMBINING_ACCENTS, "cafe\u{301} n\u{303}"),
    (COMPATIBILITY_CHARACTERS, "\u{fb01}n \u{ff21} x\u{b2}\u{2026}"),
    ("text with control or zero-width characters", "a\u{7}b\u{200b}c"),
];

/// The limit on the special token that goes into a sample. A longer one is of no use there, and is slow to search for.
const MAX_SPECIAL_TOKEN_BYTES: usize = 256;
/// The limit on the JSON of the normalizer and the pre-tokenizer together.
const MAX_PIPELINE_JSON_BYTES: usize = 1 << 20;
/// The limit on how many times longer the normalizer and the pre-tokenizer may make a text.
const MAX_TEXT_GROWTH: usize = 256;
/// How many `Replace` steps are reported. A step that inserts any text may double the length, so a tokenizer that is
/// within [`MAX_TEXT_GROWTH`] has no more of those than this.
const MAX_REPORTED_REPLACEMENTS: usize = MAX_TEXT_GROWTH.ilog2() as usize;
/// How many tokens a message shows as an example.
const EXAMPLE_TOKENS: usize = 3;

/// The ways in which a GGUF vocabulary gives other ids than the original.
#[derive(Default)]
pub(super) struct Differences {
    /// Why or how plain English gets other ids, if it does.
    english_mismatch: Option<String>,
    /// An example of how text beside a special token gets other ids, if it does.
    special_token_example: Option<String>,
    /// The other kinds of text that get other ids, each as a phrase.
    other_kinds: Vec<String>,
}

impl Differences {
    /// Records that plain English gets other ids. Only the first cause is kept.
    pub fn set_english_mismatch(&mut self, cause: String) {
        self.english_mismatch.get_or_insert(cause);
    }

    /// Records that some other kind of text gets other ids.
    pub fn add_kind(&mut self, kind: String) {
        self.other_kinds.push(kind);
    }

    /// Tells the user of the differences, and returns every kind of text that is affected. A mismatch on plain English
    /// is an error unless `allow_mismatch` is set. `path` is the original's file.
    pub fn report(self, path: &Path, allow_mismatch: bool, progress: &dyn Progress) -> Result<Vec<String>> {
        let note = |message: &str| progress.note(&format!("{}: {message}", path.display()));
        let mut kinds = self.other_kinds;
        if let Some(cause) = self.english_mismatch {
            let problem = format!("GGUF gives other token ids than this tokenizer for plain English: {cause}");
            if !allow_mismatch {
                let message = diagnostic![
                    problem,
                    "; to take a model that does worse, give ",
                    Setting::AllowTokenizerMismatch
                ];
                return Err(Error::refused(Refusal::TokenizerMismatch, path, message));
            }
            note(&problem);
            kinds.insert(0, PLAIN_ENGLISH.into());
        } else if !kinds.is_empty() {
            note(&format!(
                "GGUF gives other token ids than this tokenizer for {}",
                kinds.join("; ")
            ));
        }
        if let Some(example) = self.special_token_example {
            // This note reassures the user, so it is given only if nothing else differs.
            if kinds.is_empty() {
                note(&format!(
                    "GGUF cuts the text right beside a special token otherwise than this tokenizer: {example}. Plain text gets \
                     the same ids. A chat differs by about one space at each turn's edge, as in every GGUF of this model; that \
                     rarely matters, and needs no action"
                ));
            }
            kinds.push(BESIDE_SPECIAL_TOKEN.into());
        }
        Ok(kinds)
    }
}

/// Shortens, quotes and escapes a text from a model's files, so that it is safe to print.
pub(super) fn quoted(text: &str) -> String {
    format!("{:?}", format!("{text:.60}"))
}

/// A sample text, and what the original makes of it.
struct Sample {
    /// The kind of text that it stands for.
    kind: &'static str,
    text: String,
    expected_ids: Vec<Token>,
}

/// A record of what the original does. It is small, so the original can be dropped before the GGUF vocabulary is
/// loaded.
pub(super) struct Reference {
    samples: Vec<Sample>,
    /// The ids that the original puts before a text, such as BOS.
    leading_ids: Vec<Token>,
    /// The Unicode normal form that the original puts a text in, such as NFC.
    normal_form: Option<&'static str>,
    /// The differences that are known from the original's settings alone.
    known_differences: Differences,
}

impl Reference {
    /// Inspects the tokenizer `json` with its `added` tokens, and runs it on the samples.
    pub fn new(json: &TokenizerJson, added: &[AddedToken]) -> Self {
        let mut known_differences = differences_in_pipeline(json);
        let samples = match tokenize_samples(json, added) {
            Ok(samples) => samples,
            Err(problem) => {
                known_differences.set_english_mismatch(format!(
                    "this is assumed, since the original cannot be run: {problem:.200}"
                ));
                Vec::new()
            }
        };
        let normalizer_steps = json.normalizer_steps();
        let normal_form = ["NFKC", "NFKD", "NFC", "NFD"]
            .into_iter()
            .find(|&form| normalizer_steps.iter().any(|step| step["type"] == form));
        Self {
            samples,
            leading_ids: json.leading_ids(),
            normal_form,
            known_differences,
        }
    }

    /// Runs the `converted` tokenizer on the samples, and returns how it differs from the original.
    pub fn compare(self, converted: &Tokenizer) -> Differences {
        let mut differences = self.known_differences;
        if let Some(leading_id) = converted.bos_to_add()
            && !self.leading_ids.is_empty()
            && self.leading_ids != [leading_id]
        {
            let example = describe_difference(&[leading_id], &self.leading_ids, converted);
            differences.set_english_mismatch(format!("a text starts with {example}"));
        }
        for sample in self.samples {
            let actual = converted.encode(&sample.text, Controls::AsTokens);
            let expected = sample.expected_ids;
            if actual == expected {
                continue;
            }
            let common_prefix = actual.iter().zip(&expected).take_while(|(a, b)| a == b).count();
            let example = describe_difference(&actual[common_prefix..], &expected[common_prefix..], converted);
            let kind = sample.kind;
            match (kind, self.normal_form) {
                (PLAIN_ENGLISH, _) => differences.set_english_mismatch(example),
                (BESIDE_SPECIAL_TOKEN, _) => {
                    differences.special_token_example = Some(format!("in {:?}, {example}", sample.text));
                }
                (COMBINING_ACCENTS, Some(form @ ("NFC" | "NFKC"))) => {
                    differences.add_kind(format!("{kind}, which the original composes ({form})"));
                }
                (COMPATIBILITY_CHARACTERS, Some(form @ ("NFKC" | "NFKD"))) => {
                    differences.add_kind(format!("{kind}, which the original simplifies ({form})"));
                }
                _ => differences.add_kind(kind.into()),
            }
        }
        differences
    }
}

/// Shows the first few tokens of two lists of ids side by side, for a message.
fn describe_difference(actual: &[Token], expected: &[Token], tokenizer: &Tokenizer) -> String {
    let texts = |ids: &[Token]| -> Vec<String> {
        ids.iter()
            .take(EXAMPLE_TOKENS)
            .filter(|&&id| (id as usize) < tokenizer.vocabulary.len())
            .map(|&id| format!("{:.60}", tokenizer.vocabulary.text(id)))
            .collect()
    };
    format!("{:?} where the original has {:?}", texts(actual), texts(expected))
}

/// Finds the differences that show in the original's settings, without running it.
fn differences_in_pipeline(json: &TokenizerJson) -> Differences {
    let mut differences = Differences::default();
    for affix in [&json.model.continuing_subword_prefix, &json.model.end_of_word_suffix] {
        if let Some(affix) = affix
            && !affix.is_empty()
        {
            differences.set_english_mismatch(format!("the original marks parts of words with {}", quoted(affix)));
        }
    }
    // No fixed sample can cover `Replace` steps, since they may match anything.
    let steps = json.normalizer_steps();
    let replacements = steps.iter().filter(|step| step["type"] == "Replace");
    for step in replacements.take(MAX_REPORTED_REPLACEMENTS) {
        let Some(pattern) = step["pattern"]["String"].as_str().or(step["pattern"]["Regex"].as_str()) else {
            continue;
        };
        // GGUF's tokenizers in SentencePiece's style make this one replacement themselves.
        let replaces_space_by_marker = pattern == " " && step["content"] == "▁";
        if !replaces_space_by_marker {
            differences.add_kind(format!(
                "text that matches {}, which the original replaces",
                quoted(pattern)
            ));
        }
    }
    differences
}

/// Runs the original on every sample text, with Hugging Face's library.
fn tokenize_samples(json: &TokenizerJson, added: &[AddedToken]) -> Result<Vec<Sample>, String> {
    check_pipeline_is_safe_to_run(json)?;
    let mut texts: Vec<(&'static str, String)> = SAMPLE_TEXTS
        .iter()
        .map(|&(kind, text)| (kind, text.to_owned()))
        .collect();
    let special_token = added
        .iter()
        .rfind(|token| token.is_special && token.text.len() <= MAX_SPECIAL_TOKEN_BYTES);
    if let Some(AddedToken { text: special, .. }) = special_token {
        texts.push((BESIDE_SPECIAL_TOKEN, format!("before{special} after it{special}\nnext")));
    }

    let filter = TokenFilter::new(&texts, &json.normalizer).map_err(|error| error.to_string())?;
    let reduced_json = reduced_tokenizer_json(json, added, &filter);
    let original = tokenizers::Tokenizer::from_bytes(reduced_json.to_string()).map_err(|error| error.to_string())?;
    let mut samples = Vec::new();
    for (kind, text) in texts {
        let add_special_tokens = false;
        let encoding = original
            .encode_fast(text.as_str(), add_special_tokens)
            .map_err(|error| error.to_string())?;
        samples.push(Sample {
            kind,
            text,
            expected_ids: encoding.get_ids().to_vec(),
        });
    }
    Ok(samples)
}

/// Refuses a normalizer or pre-tokenizer that would exhaust memory or panic. A short list of replacements can double a
/// text again and again, so the growth is bounded before they run.
fn check_pipeline_is_safe_to_run(json: &TokenizerJson) -> Result<(), String> {
    let mut max_growth = 1usize;
    let mut json_bytes = 0;
    for step in json.normalizer_steps().into_iter().chain(json.pre_tokenizer_steps()) {
        max_growth = max_growth.saturating_mul(growth_factor(step));
        let step_json = step.to_string();
        json_bytes += step_json.len();
        // The library panics on a damaged step of this type within a whole tokenizer, but not on the step by itself.
        if step["type"] == "Precompiled" {
            serde_json::from_str::<Precompiled>(&step_json).map_err(|error| error.to_string())?;
        }
    }
    if max_growth > MAX_TEXT_GROWTH || json_bytes > MAX_PIPELINE_JSON_BYTES {
        return Err("its normalizer and pre-tokenizer are too large".into());
    }
    Ok(())
}

/// Estimates how many times longer one step of a normalizer or pre-tokenizer can make a text.
fn growth_factor(step: &Json) -> usize {
    if let Some(inserted) = step["content"].as_str().or(step["prepend"].as_str()) {
        return 1 + inserted.chars().count();
    }
    match step["type"].as_str() {
        // These write characters in other, longer forms.
        Some("ByteLevel" | "Metaspace" | "Precompiled") => 2,
        _ => 1,
    }
}

/// Tells which tokens could be among the ids of a sample. Such a token is a substring of one of the forms that the
/// sample takes on its way through the original's pipeline.
struct TokenFilter {
    /// All forms of all samples, joined together.
    all_forms: String,
    /// Whether `all_forms` has each of the 65,536 pairs of bytes. This rules out most tokens without a search.
    has_byte_pair: Vec<bool>,
}

impl TokenFilter {
    /// `samples` are pairs of a kind and a text, and `normalizer` is that member of tokenizer.json.
    fn new(samples: &[(&str, String)], normalizer: &Json) -> tokenizers::Result<Self> {
        let normalizer: Option<NormalizerWrapper> = serde_json::from_slice(normalizer.to_string().as_bytes())?;
        let mut texts = IndexSet::new();
        for (_, sample) in samples {
            texts.insert(sample.clone());
            if let Some(normalizer) = &normalizer {
                let mut normalized = NormalizedString::from(sample.as_str());
                normalizer.normalize(&mut normalized)?;
                texts.insert(normalized.get().to_owned());
            }
        }

        let mut all_forms = String::new();
        for text in texts {
            // The pipeline may put a space before the text, and after each special token, which ends in `>`.
            let after_first_special = text.split_once('>').map_or("", |(_, rest)| rest);
            let with_spaces = format!(" {text} {}", after_first_special.replace('>', "> "));
            let byte_level_form = alphabet::spell(with_spaces.as_bytes());
            let sentencepiece_form = with_spaces.replace(' ', "▁");
            all_forms.extend([byte_level_form, sentencepiece_form, text]);
        }
        let mut has_byte_pair = vec![false; 1 << 16];
        for pair in all_forms.as_bytes().windows(2) {
            has_byte_pair[byte_pair_index(pair)] = true;
        }
        Ok(Self {
            all_forms,
            has_byte_pair,
        })
    }

    fn may_occur(&self, token: &str) -> bool {
        let mut pairs = token.as_bytes().windows(2);
        pairs.all(|pair| self.has_byte_pair[byte_pair_index(pair)]) && self.all_forms.contains(token)
    }
}

fn byte_pair_index(pair: &[u8]) -> usize {
    (usize::from(pair[0]) << 8) | usize::from(pair[1])
}

/// Builds a tokenizer.json with only the tokens and merges that the samples can use. It gives them the same ids as the
/// whole tokenizer would, and spares loading a second large vocabulary.
fn reduced_tokenizer_json(json: &TokenizerJson, added: &[AddedToken], filter: &TokenFilter) -> Json {
    let model = &json.model;
    let is_needed = |text: &str| {
        let is_byte_token = text.len() == "<0x00>".len() && text.starts_with("<0x");
        is_byte_token || filter.may_occur(text) || model.unk_token.as_deref() == Some(text)
    };
    let needed: FxHashMap<&str, Token> = model
        .vocab
        .iter()
        .map(|(text, &id)| (text.as_str(), id))
        .filter(|(text, _)| is_needed(text))
        .collect();

    // If a merge is listed twice, the library uses the later one. So duplicates are removed from the end backwards.
    let mut reversed_merges = IndexSet::new();
    for merge in model.merges.iter().rev() {
        let (left, right) = merge.pair();
        if needed.contains_key(left) && needed.contains_key(right) && needed.contains_key(&*[left, right].concat()) {
            reversed_merges.insert((left, right));
        }
    }
    let merges: Vec<_> = reversed_merges.into_iter().rev().collect();

    let mut vocab: Map<_, _> = needed.iter().map(|(&text, id)| (text.to_owned(), json!(id))).collect();
    let mut added_tokens = Vec::new();
    for token in added.iter().filter(|token| is_needed(&token.text)) {
        vocab.insert(token.text.clone(), json!(token.id));
        // Only tokenizer.json has the flags that say how a token is matched, such as whether it absorbs spaces beside
        // it.
        let entry = json.added_tokens.iter().rfind(|entry| entry["content"] == token.text);
        let flag = |name: &str| entry.is_some_and(|entry| entry[name] == true);
        added_tokens.push(json!({
            "id": token.id,
            "content": token.text,
            "special": token.is_special,
            "single_word": flag("single_word"),
            "lstrip": flag("lstrip"),
            "rstrip": flag("rstrip"),
            "normalized": flag("normalized"),
        }));
    }

    json!({
        "added_tokens": added_tokens,
        "normalizer": json.normalizer,
        "pre_tokenizer": json.pre_tokenizer,
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": merges,
            "byte_fallback": model.byte_fallback,
            "ignore_merges": model.ignore_merges,
            "unk_token": model.unk_token,
        },
    })
}
