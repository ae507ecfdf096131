//! Checks a converted vocabulary against the checkpoint's own tokenizer, run by Hugging Face's library.

use indexmap::IndexSet;
use rustc_hash::FxHashMap;
use serde_json::{Map, Value as Json, json};
use tokenizers::normalizers::Precompiled;
use tokenizers::{NormalizedString, Normalizer, NormalizerWrapper};

use super::added_tokens::AddedToken;
use super::tokenizer_json::TokenizerJson;
use crate::tokenizer::{Controls, Token, Tokenizer, alphabet};

pub(super) const PLAIN_ENGLISH: &str = "plain English";
pub(super) const BESIDE_SPECIAL: &str = "text right beside a special token";
const COMBINING: &str = "text with combining accents";
const COMPATIBILITY: &str = "text with ligatures or full-width letters";

/// Each kind of text, and a sample of it.
const PROBES: &[(&str, &str)] = &[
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
    (COMBINING, "cafe\u{301} n\u{303}"),
    (COMPATIBILITY, "\u{fb01}n \u{ff21} x\u{b2}\u{2026}"),
    ("text with control or zero-width characters", "a\u{7}b\u{200b}c"),
];

/// A longer token is of no use in a probe, and slow to search for.
const MAX_TOKEN_BYTES: usize = 256;
/// The limits on the JSON of the normalizer and the pre-tokenizer, and on how many times longer they may make a text.
const MAX_STEPS_BYTES: usize = 1 << 20;
const MAX_GROWTH: usize = 256;

/// Where a GGUF vocabulary gives other ids than the original tokenizer.
#[derive(Default)]
pub(super) struct Differences {
    /// How plain English differs, if it does.
    pub mismatch: Option<String>,
    /// An example of how text beside a special token differs, if it does.
    pub beside_special: Option<String>,
    /// The other kinds of text that differ.
    pub kinds: Vec<String>,
}

impl Differences {
    pub fn set_mismatch(&mut self, cause: String) {
        self.mismatch.get_or_insert(cause);
    }
}

/// A text from a model's files, made short and safe to print.
pub(super) fn quoted(text: &str) -> String {
    format!("{:?}", format!("{text:.60}"))
}

struct Probe {
    kind: &'static str,
    text: String,
    /// The ids that the original gives the text.
    expected: Vec<Token>,
}

/// What the original tokenizer does, in a form that is small enough to keep while the GGUF vocabulary is read.
pub(super) struct Reference {
    probes: Vec<Probe>,
    leading_ids: Vec<Token>,
    /// The Unicode normal form that the original puts a text in, such as NFC.
    normal_form: Option<&'static str>,
    /// What its settings show without a probe.
    differences: Differences,
}

impl Reference {
    pub fn new(json: &TokenizerJson, added: &[AddedToken]) -> Self {
        let mut differences = Differences::default();
        let affixes = [&json.model.continuing_subword_prefix, &json.model.end_of_word_suffix];
        if let Some(affix) = affixes.into_iter().flatten().find(|affix| !affix.is_empty()) {
            differences.set_mismatch(format!("the original marks parts of words with {}", quoted(affix)));
        }
        // No fixed probe can cover these, since they may replace anything.
        let normalizers = json.normalizers();
        let replacements = normalizers.iter().filter(|step| step["type"] == "Replace");
        for step in replacements.take(MAX_GROWTH.ilog2() as usize) {
            let pattern = step["pattern"]["String"].as_str().or(step["pattern"]["Regex"].as_str());
            if let Some(pattern) = pattern.filter(|&pattern| pattern != " " || step["content"] != "▁") {
                let kind = format!("text that matches {}, which the original replaces", quoted(pattern));
                differences.kinds.push(kind);
            }
        }
        let probes = run_probes(json, added).unwrap_or_else(|problem| {
            differences.set_mismatch(format!(
                "this is assumed, since the original cannot be run: {problem:.200}"
            ));
            Vec::new()
        });
        let has_step = |name: &&str| normalizers.iter().any(|step| step["type"] == *name);
        Self {
            probes,
            leading_ids: json.leading_ids(),
            normal_form: ["NFKC", "NFKD", "NFC", "NFD"].into_iter().find(has_step),
            differences,
        }
    }

    pub fn compare(self, ours: &Tokenizer) -> Differences {
        let mut differences = self.differences;
        let spell = |ids: &[Token]| -> Vec<String> {
            let known = ids.iter().take(3).filter(|&&id| (id as usize) < ours.vocabulary.len());
            known.map(|&id| format!("{:.60}", ours.vocabulary.text(id))).collect()
        };
        let contrast = |found: &[Token], expected: &[Token]| {
            format!("{:?} where the original has {:?}", spell(found), spell(expected))
        };
        if let Some(leading) = ours.leading_token()
            && !self.leading_ids.is_empty()
            && self.leading_ids != [leading]
        {
            differences.set_mismatch(format!(
                "a text starts with {}",
                contrast(&[leading], &self.leading_ids)
            ));
        }
        for Probe { kind, text, expected } in self.probes {
            let found = ours.encode(&text, Controls::AsTokens);
            if found == expected {
                continue;
            }
            let same = found.iter().zip(&expected).take_while(|(a, b)| a == b).count();
            let example = contrast(&found[same..], &expected[same..]);
            let phrase = match (kind, self.normal_form) {
                (PLAIN_ENGLISH, _) => {
                    differences.set_mismatch(example);
                    continue;
                }
                (BESIDE_SPECIAL, _) => {
                    differences.beside_special = Some(format!("in {text:?}, {example}"));
                    continue;
                }
                (COMBINING, Some(form @ ("NFC" | "NFKC"))) => format!("{kind}, which the original composes ({form})"),
                (COMPATIBILITY, Some(form @ ("NFKC" | "NFKD"))) => {
                    format!("{kind}, which the original simplifies ({form})")
                }
                _ => kind.into(),
            };
            differences.kinds.push(phrase);
        }
        differences
    }
}

/// A short list of replacements can double a text again and again, so they are bounded before they run.
fn check_steps(json: &TokenizerJson) -> Result<(), String> {
    let mut growth = 1usize;
    let mut bytes = 0;
    for step in json.normalizers().into_iter().chain(json.pre_tokenizers()) {
        let inserted = step["content"].as_str().or(step["prepend"].as_str());
        let respells = ["ByteLevel", "Metaspace", "Precompiled"]
            .map(Some)
            .contains(&step["type"].as_str());
        growth = growth.saturating_mul(1 + inserted.map_or(usize::from(respells), |text| text.chars().count()));
        let text = step.to_string();
        bytes += text.len();
        // Within a whole tokenizer, the library panics on a damaged step of this type.
        if step["type"] == "Precompiled" {
            serde_json::from_str::<Precompiled>(&text).map_err(|error| error.to_string())?;
        }
    }
    if growth > MAX_GROWTH || bytes > MAX_STEPS_BYTES {
        return Err("its normalizer and pre-tokenizer are too large".into());
    }
    Ok(())
}

/// Every spelling that a part of the probes may have on its way through the original tokenizer.
struct Spellings {
    text: String,
    /// For each pair of bytes, whether `text` has it. This rules out most tokens without a search.
    has_pair: Vec<bool>,
}

impl Spellings {
    fn new(probes: &[(&str, String)], normalizer: &Json) -> tokenizers::Result<Self> {
        let normalizer: Option<NormalizerWrapper> = serde_json::from_slice(normalizer.to_string().as_bytes())?;
        let mut forms = IndexSet::new();
        for (_, probe) in probes {
            forms.insert(probe.clone());
            if let Some(normalizer) = &normalizer {
                let mut normalized = NormalizedString::from(probe.as_str());
                normalizer.normalize(&mut normalized)?;
                forms.insert(normalized.get().to_owned());
            }
        }
        let mut text = String::new();
        for form in forms {
            // A space may be put before the text, and after a special token.
            let spaced = format!(
                " {form} {}",
                form.split_once('>').map_or("", |(_, rest)| rest).replace('>', "> ")
            );
            text.extend([alphabet::spell(spaced.as_bytes()), spaced.replace(' ', "▁"), form]);
        }
        let mut has_pair = vec![false; 1 << 16];
        for pair in text.as_bytes().windows(2) {
            has_pair[Self::index(pair)] = true;
        }
        Ok(Self { text, has_pair })
    }

    fn index(pair: &[u8]) -> usize {
        usize::from(pair[0]) << 8 | usize::from(pair[1])
    }

    fn contains(&self, token: &str) -> bool {
        token.as_bytes().windows(2).all(|pair| self.has_pair[Self::index(pair)]) && self.text.contains(token)
    }
}

fn run_probes(json: &TokenizerJson, added: &[AddedToken]) -> Result<Vec<Probe>, String> {
    check_steps(json)?;
    let mut probes: Vec<_> = PROBES.iter().map(|&(kind, text)| (kind, text.to_owned())).collect();
    let special = added
        .iter()
        .rfind(|token| token.is_special && token.text.len() <= MAX_TOKEN_BYTES);
    if let Some(AddedToken { text: special, .. }) = special {
        probes.push((BESIDE_SPECIAL, format!("before{special} after it{special}\nnext")));
    }
    let spellings = Spellings::new(&probes, &json.normalizer).map_err(|error| error.to_string())?;
    let small = reduced(json, added, &spellings);
    let theirs = tokenizers::Tokenizer::from_bytes(small.to_string()).map_err(|error| error.to_string())?;
    let mut results = Vec::new();
    for (kind, text) in probes {
        let encoding = theirs
            .encode_fast(text.as_str(), false)
            .map_err(|error| error.to_string())?;
        let expected = encoding.get_ids().to_vec();
        results.push(Probe { kind, text, expected });
    }
    Ok(results)
}

/// A tokenizer.json with only the tokens that can show in a probe's ids, which spares a second whole vocabulary.
fn reduced(json: &TokenizerJson, added: &[AddedToken], spellings: &Spellings) -> Json {
    let model = &json.model;
    let is_wanted = |text: &str| {
        let is_byte_token = text.len() == "<0x00>".len() && text.starts_with("<0x");
        is_byte_token || spellings.contains(text) || model.unk_token.as_deref() == Some(text)
    };
    let wanted = model.vocab.iter().filter(|(text, _)| is_wanted(&text.0));
    let wanted: FxHashMap<&str, Token> = wanted.map(|(text, &id)| (&*text.0, id)).collect();
    // Of a merge that is listed twice, the library heeds the later one.
    let mut merges = IndexSet::new();
    for (left, right) in model.merges.iter().rev().map(|merge| merge.parts()) {
        if wanted.contains_key(left) && wanted.contains_key(right) && wanted.contains_key(&*[left, right].concat()) {
            merges.insert((left, right));
        }
    }
    let merges: Vec<_> = merges.into_iter().rev().collect();

    let mut vocab: Map<_, _> = wanted.iter().map(|(&text, id)| (text.to_owned(), json!(id))).collect();
    let mut added_tokens = Vec::new();
    for token in added.iter().filter(|token| is_wanted(&token.text)) {
        vocab.insert(token.text.clone(), json!(token.id));
        // Only tokenizer.json says whether a token takes up the spaces beside it.
        let entry = json.added_tokens.iter().rfind(|entry| entry["content"] == token.text);
        let flag = |name: &str| entry.is_some_and(|entry| entry[name] == true);
        added_tokens.push(json!({
            "id": token.id, "content": token.text, "special": token.is_special, "single_word": flag("single_word"),
            "lstrip": flag("lstrip"), "rstrip": flag("rstrip"), "normalized": flag("normalized"),
        }));
    }

    json!({
        "added_tokens": added_tokens,
        "normalizer": json.normalizer,
        "pre_tokenizer": json.pre_tokenizer,
        "model": {
            "type": "BPE", "vocab": vocab, "merges": merges,
            "byte_fallback": model.byte_fallback, "ignore_merges": model.ignore_merges, "unk_token": model.unk_token,
        },
    })
}
