//! Checks that a model's chat template, vocabulary and end-of-generation tokens agree with each other.
//!
//! A model that fails these checks still loads, but chats badly: it sees a prompt in another model's format, stops in
//! mid-sentence, or never stops. They run for `ggmill check`, and before and after each change to a model's keys.

use std::path::Path;

use indexmap::IndexSet;

use crate::chat::built_in::BuiltInTemplate;
use crate::chat::{ChatTemplate, Message};
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::common::text;
use crate::gguf::Metadata;
use crate::tokenizer::{END_TEXTS, Kind, Token, Tokenizer, merge_check, suppressed_tokens, token_key};

/// The content of each message in the sample conversation that the template is tried on.
const SAMPLE_CONTENT: &str = "Good morning";
/// This pattern matches text that looks like a special token, such as `<|im_end|>`, `<|turn>`, `<turn|>`, `<｜User｜>`
/// and `<end_of_turn>`.
const MARKER_PATTERN: &str = r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_turn>";
/// Zephyr and the models derived from it were trained with these markers as plain text, so they need not be tokens.
const PLAIN_TEXT_MARKERS: [&str; 3] = ["<|system|>", "<|user|>", "<|assistant|>"];
/// ERNIE 4.5's template puts this token after a past turn, but the model ends a new turn with its EOS token. So this
/// one need not end generation.
const ERNIE_PAST_TURN_END: &str = "<|end_of_sentence|>";

/// A flaw that lets a model load, but keeps it from chatting as it should.
#[derive(PartialEq)]
pub(crate) struct Warning {
    /// The description of the flaw, for the user.
    pub problem: String,
    pub repair: Repair,
    /// Whether the flaw is so bad that no reply can depend on the user's message.
    pub makes_chat_useless: bool,
}

/// The change to the metadata that would fix a [`Warning`]. `check` turns it into a `ggmill edit` command.
#[derive(PartialEq)]
pub(crate) enum Repair {
    /// Replace the chat template by the built-in template with this name.
    UseBuiltInTemplate(&'static str),
    /// Set the metadata key `key` to the token `id`.
    SetToken { key: String, id: Token },
    /// Copy the tokenizer from the original checkpoint, because the right value cannot be inferred from this file.
    CopyFromOriginal,
}

/// The problems of a model's tokenizer, special tokens and chat template.
#[derive(Default)]
pub(crate) struct TokenizerFindings {
    /// Problems that keep the model from loading or from working.
    pub faults: Vec<String>,
    /// Flaws with which the model loads, but chats badly.
    pub warnings: Vec<Warning>,
    /// The reason why the template could not be checked, if there is one.
    pub not_checked: Option<String>,
}

impl TokenizerFindings {
    /// Checks the ids of the special tokens, the BPE merges and the chat template, if the model has a vocabulary.
    pub fn new(metadata: &Metadata) -> Self {
        let mut findings = Self::default();
        let Some(tokens) = metadata.tokens() else {
            return findings;
        };
        // The chat checks get a copy without the invalid ids, so that they can still load the tokenizer.
        let mut with_valid_ids = metadata.clone();
        for (key, value) in metadata.iter() {
            if !(key.starts_with("tokenizer.ggml.") && key.ends_with("_token_id")) {
                continue;
            }
            let is_valid = value
                .as_integer()
                .is_some_and(|id| (0..tokens.len() as i128).contains(&id));
            if !is_valid {
                findings.faults.push(format!(
                    "{key} is {value:.40}, but there are only {} tokens",
                    tokens.len()
                ));
                with_valid_ids.remove(key);
            }
        }
        if let Some(fault) = merge_check::missing_merges_fault(metadata) {
            findings.faults.push(fault);
        }
        if let Some(reason) = Tokenizer::unsupported(metadata) {
            findings.not_checked = Some(format!("{reason}; so the template was not checked"));
            return findings;
        }
        match find_warnings(&with_valid_ids) {
            Ok(warnings) => findings.warnings = warnings,
            Err(fault) => findings.faults.push(fault),
        }
        findings
    }

    /// Returns the first fault or, if there is none, the first warning that makes chat useless.
    fn first_serious_problem(&self) -> Option<&str> {
        if let Some(fault) = self.faults.first() {
            return Some(fault);
        }
        let warning = self.warnings.iter().find(|warning| warning.makes_chat_useless)?;
        Some(&warning.problem)
    }
}

/// Refuses a change to the keys of the model at `path` that breaks a working tokenizer or chat template, unless `force`
/// is set. Any problems of a change that is accepted are reported as notes.
pub(crate) fn check_change(
    path: &Path,
    before: &Metadata,
    after: &Metadata,
    force: bool,
    progress: &dyn Progress,
) -> Result<()> {
    let old = TokenizerFindings::new(before);
    let new = TokenizerFindings::new(after);
    // One fault can hide another, so a file that already has one is never refused, and can be repaired step by step.
    if let Some(fault) = new.first_serious_problem()
        && old.first_serious_problem().is_none()
        && !force
    {
        let message = diagnostic![
            format!("after this change, {fault}; nothing was written, but "),
            Setting::Force,
            " would"
        ];
        return Err(Error::refused(Refusal::BreaksTokenizer, path, message));
    }
    for fault in &new.faults {
        progress.note(fault);
    }
    for warning in &new.warnings {
        progress.note(&warning.problem);
    }
    Ok(())
}

/// Checks the template and the end tokens. It returns an error for a real fault, which keeps the tokenizer from loading
/// or the template from rendering.
fn find_warnings(metadata: &Metadata) -> Result<Vec<Warning>, String> {
    let tokenizer = Tokenizer::new(metadata)?;
    let built_in = BuiltInTemplate::for_vocabulary(&tokenizer);
    let mut warnings = Vec::new();

    // The template's end-of-turn token is trusted only if the template itself passes.
    let mut end_of_turn = None;
    if let Some(template) = ChatTemplate::of(metadata)? {
        match check_template(&tokenizer, &template, built_in)? {
            Some(warning) => warnings.push(warning),
            None => end_of_turn = template.end_of_turn(&tokenizer),
        }
    }

    let suggested_end = end_of_turn.or_else(|| guess_end_token(&tokenizer, built_in));
    for role in ["eos", "eot"] {
        if let Some(warning) = check_end_token_is_special(metadata, &tokenizer, token_key(role), suggested_end)? {
            warnings.push(warning);
        }
    }

    if let Some(id) = end_of_turn
        && !tokenizer.vocabulary.ends_generation(id)
        && tokenizer.vocabulary.text(id) != ERNIE_PAST_TURN_END
    {
        let key = token_key("eot");
        warnings.push(Warning {
            problem: format!(
                "turns end with token {}, but that is no end token, so a reply runs on",
                describe_token(&tokenizer, id)
            ),
            repair: Repair::SetToken { key, id },
            makes_chat_useless: false,
        });
    }

    let suppressed = suppressed_tokens(metadata, tokenizer.vocabulary.len())?;
    if let Some(id) = end_of_turn
        && suppressed.contains(&id)
    {
        warnings.push(Warning {
            problem: format!(
                "turns end with token {}, but that is never sampled, so a reply runs on",
                describe_token(&tokenizer, id)
            ),
            repair: Repair::CopyFromOriginal,
            makes_chat_useless: false,
        });
    }
    Ok(warnings)
}

/// Renders a sample conversation, and warns if the result lacks the messages or has markers that are not in the
/// vocabulary. `built_in` is the built-in template that fits the vocabulary, which is suggested as the repair.
fn check_template(
    tokenizer: &Tokenizer,
    template: &ChatTemplate,
    built_in: Option<&BuiltInTemplate>,
) -> Result<Option<Warning>, String> {
    let repair = match built_in {
        Some(built_in) => Repair::UseBuiltInTemplate(built_in.name),
        None => Repair::CopyFromOriginal,
    };
    let messages = ["user", "assistant", "user"].map(|role| Message::new(role, SAMPLE_CONTENT));
    let prompt = template.render(tokenizer, &messages, /* add_generation_prompt */ true)?;
    if !prompt.contains(SAMPLE_CONTENT) {
        return Ok(Some(Warning {
            problem: "the chat template leaves out what the messages say".into(),
            repair,
            makes_chat_useless: true,
        }));
    }

    let marker_pattern = regex::Regex::new(MARKER_PATTERN).expect("the pattern is valid");
    let mut unknown_markers = IndexSet::new();
    for found in marker_pattern.find_iter(&prompt) {
        let marker = found.as_str();
        if tokenizer.special(marker).is_none() && !PLAIN_TEXT_MARKERS.contains(&marker) {
            unknown_markers.insert(marker);
        }
    }
    if unknown_markers.is_empty() {
        return Ok(None);
    }
    let unknown_markers: Vec<&str> = unknown_markers.into_iter().collect();
    Ok(Some(Warning {
        problem: format!(
            "the chat template has markers that are not tokens of this vocabulary, so it is for another model: {}",
            text::abbreviated_list(&unknown_markers)
        ),
        repair,
        makes_chat_useless: false,
    }))
}

/// Guesses the token that should end generation from the vocabulary alone: the end-of-turn token of the built-in
/// template that fits it, or else the first well-known end token that it has.
fn guess_end_token(tokenizer: &Tokenizer, built_in: Option<&BuiltInTemplate>) -> Option<Token> {
    match built_in {
        Some(built_in) => built_in.end_of_turn(tokenizer),
        None => END_TEXTS.iter().find_map(|text| tokenizer.special(text)),
    }
}

/// Warns if the end token that the metadata `key` names is an ordinary text token. `suggested_end` is the token to
/// propose in its place.
fn check_end_token_is_special(
    metadata: &Metadata,
    tokenizer: &Tokenizer,
    key: String,
    suggested_end: Option<Token>,
) -> Result<Option<Warning>, String> {
    let Some(id) = metadata.optional::<Token>(&key)? else {
        return Ok(None);
    };
    // Without token types, every token would look like plain text.
    let has_token_types = metadata.get("tokenizer.ggml.token_type").is_some();
    if !has_token_types || !matches!(tokenizer.vocabulary.kind(id), Kind::Normal | Kind::Byte) {
        return Ok(None);
    }
    let problem = format!(
        "{key} is {}, which is plain text, so a reply ends wherever it comes",
        describe_token(tokenizer, id)
    );
    let repair = match suggested_end {
        Some(id) => Repair::SetToken { key, id },
        None => Repair::CopyFromOriginal,
    };
    Ok(Some(Warning {
        problem,
        repair,
        makes_chat_useless: false,
    }))
}

/// Formats a token for a message, as in `2 ("<|im_end|>")`.
fn describe_token(tokenizer: &Tokenizer, id: Token) -> String {
    format!("{id} ({:?})", tokenizer.decode(&[id]))
}
