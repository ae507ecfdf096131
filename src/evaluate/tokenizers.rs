//! Compares a model's tokenizer, BOS and EOS tokens and chat template with those of its base model.
//!
//! Validation feeds the base's token ids to every model, so its figures cannot show that any of these is wrong. Yet
//! even a model with exactly the base's weights writes nonsense if its tokenizer splits text differently. Validation
//! therefore also calls [`differences`], and by default fails a model whose token ids would differ.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;
use serde_json::{Map, Value as Json};

use super::built_in;
use crate::chat::{ChatTemplate, Message};
use crate::common::error::{Error, InFile, Result};
use crate::common::text;
use crate::dataset::Conversation;
use crate::gguf::{Metadata, Value};
use crate::source::Source;
use crate::tokenizer::{Controls, Token, Tokenizer, suppressed_tokens, token_key};

/// The part of a model in which it differs from its base.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Part {
    /// The rules by which text becomes tokens, such as the merges and the pre-tokenizer.
    Tokenizer,
    /// The BOS token, and whether a text begins with it.
    StartToken,
    /// The EOS token, and the others that end a reply.
    EndToken,
    /// The chat template.
    ChatTemplate,
    /// The list of tokens that are never sampled.
    SuppressedTokens,
    /// The most tokens that the model says it can take.
    ContextLength,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tokenizer => "tokenizer",
            Self::StartToken => "start token",
            Self::EndToken => "end token",
            Self::ChatTemplate => "chat template",
            Self::SuppressedTokens => "list of suppressed tokens",
            Self::ContextLength => "context length",
        })
    }
}

/// A way in which a model differs from its base, apart from its weights.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The part of the model that differs.
    pub part: Part,
    /// A description of the difference for the user.
    pub detail: String,
    /// Whether the model gets other token ids than the base for a text or for a plain conversation.
    pub changes_ids: bool,
}

/// Fails unless every token id means the same in both models. Otherwise their logits cannot be compared at all.
pub(crate) fn check_same_vocabulary(base: &Source, model: &Source) -> Result<()> {
    const KEY: &str = "tokenizer.ggml.tokens";
    if base.metadata.tokens() == model.metadata.tokens() {
        return Ok(());
    }
    let expected: Vec<String> = base.metadata.required(KEY).in_file(&base.path)?;
    let found: Vec<String> = model.metadata.required(KEY).in_file(&model.path)?;
    let difference = match expected.iter().zip(&found).position(|(a, b)| a != b) {
        Some(id) => format!("token {id} is {:?} here and {:?} there", found[id], expected[id]),
        None => format!("{} tokens here and {} there", found.len(), expected.len()),
    };
    let base = base.path.display();
    Err(Error::file(
        &model.path,
        format!("its vocabulary differs from that of {base}, so they cannot be compared: {difference}"),
    ))
}

/// The tokenizer and the metadata of one of the two models that are compared.
struct ModelTokenizer<'a> {
    metadata: &'a Metadata,
    tokenizer: &'a Tokenizer,
}

impl ModelTokenizer<'_> {
    /// Formats a token for a message, as in `2 ("<|im_end|>")`.
    fn describe_token(&self, token: Option<Token>) -> String {
        match token {
            Some(id) => format!("{id} ({:?})", self.tokenizer.decode(&[id])),
            None => "none".into(),
        }
    }

    /// Lists, for a message, the tokens that are in only one of two sets. Returns `None` if the sets are equal.
    fn list_tokens_in_only_one(&self, a: &BTreeSet<Token>, b: &BTreeSet<Token>) -> Option<String> {
        if a == b {
            return None;
        }
        let tokens: Vec<String> = a
            .symmetric_difference(b)
            .map(|&id| self.describe_token(Some(id)))
            .collect();
        Some(text::abbreviated_list(&tokens))
    }

    fn eos(&self) -> Option<Token> {
        self.metadata.optional(&token_key("eos")).ok().flatten()
    }

    /// Returns the EOS token if the metadata tells llama.cpp to append it to each text.
    fn appended_eos(&self) -> Option<Token> {
        if self.metadata.get("tokenizer.ggml.add_eos_token") == Some(&Value::Bool(true)) {
            self.eos()
        } else {
            None
        }
    }

    /// Returns the tokens that are never sampled. A malformed list counts as empty, since the model then does not load.
    fn suppressed(&self) -> BTreeSet<Token> {
        let tokens = suppressed_tokens(self.metadata, self.tokenizer.vocabulary.len());
        tokens.unwrap_or_default().into_iter().collect()
    }

    /// Returns the default chat template and any named ones, such as that for tool use, sorted by their keys.
    fn templates(&self) -> Vec<(&str, &Value)> {
        let is_template = |key: &str| key == ChatTemplate::KEY || key.starts_with("tokenizer.chat_template.");
        let mut templates: Vec<_> = self.metadata.iter().filter(|(key, _)| is_template(key)).collect();
        templates.sort_by_key(|(key, _)| *key);
        templates
    }

    /// Renders a conversation with the chat template, and tokenizes the result.
    fn prompt(&self, conversation: &[Message], variables: &Map<String, Json>) -> Result<Vec<Token>, String> {
        let template =
            ChatTemplate::for_variables(self.metadata, variables.clone())?.ok_or("it has no chat template")?;
        template.prompt(self.tokenizer, conversation)
    }

    /// Describes the first position at which a model's ids, `found`, differ from the base's, `expected`. Returns `None`
    /// if they are equal.
    fn describe_first_difference(&self, found: &[Token], expected: &[Token]) -> Option<String> {
        /// The number of tokens from each model that the message shows.
        const SHOWN_TOKENS: usize = 3;
        let position = (0..found.len().max(expected.len())).find(|&index| found.get(index) != expected.get(index))?;
        let excerpt = |ids: &[Token]| -> Vec<String> {
            let shown = ids[position..].iter().take(SHOWN_TOKENS);
            shown.map(|&id| self.tokenizer.decode(&[id])).collect()
        };
        let (found, expected) = (excerpt(found), excerpt(expected));
        Some(format!(
            "from token {position} on, it has {found:?} where the base has {expected:?}"
        ))
    }
}

/// Compares the token ids that the two models give to `texts`. If those are equal, it still reports a different
/// pre-tokenizer, since that may matter for other text.
fn compare_text_ids(base: &ModelTokenizer, model: &ModelTokenizer, texts: &[&str]) -> Option<Difference> {
    // The built-in text has digits, code and several scripts, which a user's text may lack.
    for text in texts.iter().chain([&built_in::TEXT]) {
        let found = model.tokenizer.encode(text, Controls::AsText);
        let expected = base.tokenizer.encode(text, Controls::AsText);
        if let Some(mismatch) = base.describe_first_difference(&found, &expected) {
            return Some(Difference {
                part: Part::Tokenizer,
                detail: format!("it cuts text into other token ids: {mismatch}"),
                changes_ids: true,
            });
        }
    }
    let model_pre = model.metadata.get("tokenizer.ggml.pre")?;
    let base_pre = base.metadata.get("tokenizer.ggml.pre")?;
    if model_pre == base_pre {
        return None;
    }
    Some(Difference {
        part: Part::Tokenizer,
        detail: format!(
            "its pre-tokenizer is {model_pre:.40}, and the base's is {base_pre:.40}; the ids of these texts are the same"
        ),
        changes_ids: false,
    })
}

/// Returns the end of a sentence that says that `model` has the token `found` where `base` has the token `expected`.
fn contrast(model: &ModelTokenizer, found: Option<Token>, base: &ModelTokenizer, expected: Option<Token>) -> String {
    let (found, expected) = (model.describe_token(found), base.describe_token(expected));
    format!("is {found}, and the base's is {expected}")
}

/// Compares the BOS token that each model puts before a text, and then the one that its vocabulary declares.
fn compare_start_tokens(base: &ModelTokenizer, model: &ModelTokenizer) -> Option<Difference> {
    let (model_added, base_added) = (model.tokenizer.bos_to_add(), base.tokenizer.bos_to_add());
    if model_added != base_added {
        return Some(Difference {
            part: Part::StartToken,
            detail: format!(
                "the BOS token that begins each text {}",
                contrast(model, model_added, base, base_added)
            ),
            changes_ids: true,
        });
    }
    let (model_bos, base_bos) = (model.tokenizer.vocabulary.bos, base.tokenizer.vocabulary.bos);
    if model_bos != base_bos {
        return Some(Difference {
            part: Part::StartToken,
            detail: format!("its BOS token {}", contrast(model, model_bos, base, base_bos)),
            changes_ids: false,
        });
    }
    None
}

/// Compares the EOS token that each model appends to a text, then the one that its metadata declares, and then the
/// whole set of tokens that end generation.
fn compare_end_tokens(base: &ModelTokenizer, model: &ModelTokenizer) -> Option<Difference> {
    if model.appended_eos() != base.appended_eos() {
        let tokens = contrast(model, model.appended_eos(), base, base.appended_eos());
        return Some(Difference {
            part: Part::EndToken,
            detail: format!("the EOS token that is added to each text {tokens}"),
            changes_ids: true,
        });
    }
    if model.eos() != base.eos() {
        return Some(Difference {
            part: Part::EndToken,
            detail: format!("its EOS token {}", contrast(model, model.eos(), base, base.eos())),
            changes_ids: false,
        });
    }

    let model_ends: BTreeSet<Token> = model.tokenizer.vocabulary.ends.iter().copied().collect();
    let base_ends: BTreeSet<Token> = base.tokenizer.vocabulary.ends.iter().copied().collect();
    let tokens = base.list_tokens_in_only_one(&model_ends, &base_ends)?;
    Some(Difference {
        part: Part::EndToken,
        detail: format!("only one of the two ends a reply at token {tokens}"),
        changes_ids: false,
    })
}

/// Compares the tokens that are never sampled. Scoring reads the logits as they are, so it cannot notice these.
fn compare_suppressed_tokens(base: &ModelTokenizer, model: &ModelTokenizer) -> Option<Difference> {
    let tokens = base.list_tokens_in_only_one(&model.suppressed(), &base.suppressed())?;
    Some(Difference {
        part: Part::SuppressedTokens,
        detail: format!("only one of the two can write token {tokens}"),
        changes_ids: false,
    })
}

/// Compares the context lengths, by which llama.cpp sizes its context, and which scoring short chunks cannot notice.
fn compare_context_lengths(base: &Metadata, model: &Metadata) -> Option<Difference> {
    let length_of = |metadata: &Metadata| {
        let architecture = metadata.architecture().ok()?;
        metadata.get(&format!("{architecture}.context_length"))?.as_integer()
    };
    let (found, expected) = (length_of(model)?, length_of(base)?);
    if found == expected {
        return None;
    }
    Some(Difference {
        part: Part::ContextLength,
        detail: format!("it takes {found} tokens, and the base takes {expected}"),
        changes_ids: false,
    })
}

/// Describes how the token ids of a simple conversation, or of one of the `users`, differ between the two models.
/// Returns `None` if they do not.
///
/// The simple one has a system message if the base's template accepts one. That way, a template that differs only in
/// its default system message still passes.
fn compare_conversation(base: &ModelTokenizer, model: &ModelTokenizer, users: &[&Conversation]) -> Option<String> {
    let conversation = [
        Message::new("system", "Answer briefly."),
        Message::new("user", "What does a miller do?"),
        Message::new("assistant", "A miller grinds grain."),
        Message::new("user", "And a baker?"),
    ];
    let no_variables = Map::new();
    let accepts_system_message = base.prompt(&conversation, &no_variables).is_ok();
    let mut cases = vec![(&conversation[usize::from(!accepts_system_message)..], &no_variables)];
    cases.extend(users.iter().map(|own| (own.messages.as_slice(), &own.variables)));
    for (turns, variables) in cases {
        let Ok(expected) = base.prompt(turns, variables) else {
            continue;
        };
        let mismatch = match model.prompt(turns, variables) {
            Ok(found) => base.describe_first_difference(&found, &expected),
            Err(problem) => Some(problem),
        };
        if mismatch.is_some() {
            return mismatch;
        }
    }
    None
}

/// Compares the chat templates, and the token ids that a conversation gets. `differences` holds those that were found
/// in the tokenizer and the special tokens, and this adds to them or extends one of them.
fn compare_chat(
    base: &ModelTokenizer,
    model: &ModelTokenizer,
    conversations: &[&Conversation],
    differences: &mut Vec<Difference>,
) {
    // If plain text already gets other ids, so does every conversation, which then says nothing about the template.
    let mut conversation_detail = None;
    if !differences.iter().any(|difference| difference.changes_ids)
        && let Some(mismatch) = compare_conversation(base, model, conversations)
    {
        conversation_detail = Some(format!("a conversation gets other token ids: {mismatch}"));
    }

    if model.templates() != base.templates() {
        differences.push(Difference {
            part: Part::ChatTemplate,
            changes_ids: conversation_detail.is_some(),
            detail: conversation_detail.unwrap_or_else(|| "its chat template is not the base's".into()),
        });
        return;
    }
    let Some(detail) = conversation_detail else {
        return;
    };
    // The templates are equal, so the cause is a BOS or EOS token that they insert, or else how their markers are
    // tokenized.
    match differences
        .iter_mut()
        .rfind(|difference| difference.part != Part::Tokenizer)
    {
        Some(special_token_difference) => {
            special_token_difference.changes_ids = true;
            special_token_difference.detail += &format!(", so {detail}");
        }
        None => differences.push(Difference {
            part: Part::Tokenizer,
            detail,
            changes_ids: true,
        }),
    }
}

/// Returns the metadata entries that define the tokenizer and the chat templates.
fn tokenizer_entries(metadata: &Metadata) -> impl Iterator<Item = (&str, &Value)> {
    metadata.iter().filter(|(key, _)| key.starts_with("tokenizer."))
}

/// Lists the ways in which `model` handles text differently from `base`. The two must have passed
/// [`check_same_vocabulary`]. Their tokenizers are tried on `texts` and on the built-in text, and their templates on
/// `conversations`.
pub(super) fn differences(
    base: &Source,
    base_tokenizer: &Tokenizer,
    model: &Source,
    texts: &[&str],
    conversations: &[&Conversation],
) -> Vec<Difference> {
    let context_difference = compare_context_lengths(&base.metadata, &model.metadata);
    // Phi-3's handling of white space depends on the model's name, so equal entries prove equal ids only under one
    // name.
    let has_same_name = base.metadata.get("general.name") == model.metadata.get("general.name");
    if has_same_name && tokenizer_entries(&base.metadata).eq(tokenizer_entries(&model.metadata)) {
        return Vec::from_iter(context_difference);
    }
    let model_tokenizer = match Tokenizer::new(&model.metadata) {
        Ok(tokenizer) => tokenizer,
        Err(problem) => {
            return vec![Difference {
                part: Part::Tokenizer,
                detail: format!("its tokenizer does not load: {problem}"),
                changes_ids: true,
            }];
        }
    };
    let base = ModelTokenizer {
        metadata: &base.metadata,
        tokenizer: base_tokenizer,
    };
    let model = ModelTokenizer {
        metadata: &model.metadata,
        tokenizer: &model_tokenizer,
    };

    let mut differences = Vec::new();
    if let Some(difference) = compare_text_ids(&base, &model, texts) {
        differences.push(difference);
    }
    if let Some(difference) = compare_start_tokens(&base, &model) {
        differences.push(difference);
    }
    if let Some(difference) = compare_end_tokens(&base, &model) {
        differences.push(difference);
    }
    compare_chat(&base, &model, conversations, &mut differences);
    differences.extend(compare_suppressed_tokens(&base, &model));
    differences.extend(context_difference);
    differences
}
