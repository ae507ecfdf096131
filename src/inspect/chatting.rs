//! Tests a model's chat template, its vocabulary and its end tokens against each other.

use indexmap::IndexSet;

use crate::chat::formats::Format;
use crate::chat::{ChatTemplate, Message};
use crate::common::text;
use crate::gguf::Metadata;
use crate::tokenizer::{END_TEXTS, Kind, Token, Tokenizer, token_key};

const GREETING: &str = "Good morning";
/// Such as `<|im_end|>`, `<|turn>`, `<turn|>`, `<｜User｜>` and `<end_of_turn>`.
const MARKER: &str = r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_turn>";
/// Zephyr and its heirs were trained with these as plain text.
const PLAIN_MARKERS: [&str; 3] = ["<|system|>", "<|user|>", "<|assistant|>"];
/// ERNIE 4.5 has this after a past turn, but ends a new one with its own end token.
const ONLY_AFTER_PAST_TURNS: &str = "<|end_of_sentence|>";

/// The model loads, but will not chat as it should.
#[derive(PartialEq)]
pub(crate) struct Warning {
    pub problem: String,
    pub repair: Repair,
    /// No reply can depend on what it is a reply to.
    pub makes_chat_useless: bool,
}

#[derive(PartialEq)]
pub(crate) enum Repair {
    /// The built-in one with this name.
    Template(&'static str),
    SetToken {
        key: String,
        id: Token,
    },
    /// Only the original can tell what is right.
    FromOriginal,
}

fn in_template(tokenizer: &Tokenizer, template: &ChatTemplate, repair: Repair) -> Result<Option<Warning>, String> {
    let turns = ["user", "assistant", "user"].map(|role| Message::new(role, GREETING));
    let text = template.render(tokenizer, &turns, true)?;
    if !text.contains(GREETING) {
        return Ok(Some(Warning {
            problem: "the chat template leaves out what the messages say".into(),
            repair,
            makes_chat_useless: true,
        }));
    }
    let pattern = regex::Regex::new(MARKER).expect("the pattern is valid");
    let markers = pattern.find_iter(&text).map(|found| found.as_str());
    let is_strange = |marker: &&str| tokenizer.special(marker).is_none() && !PLAIN_MARKERS.contains(marker);
    let strange = Vec::from_iter(markers.filter(is_strange).collect::<IndexSet<_>>());
    Ok((!strange.is_empty()).then(|| Warning {
        problem: format!(
            "the chat template has markers that are not tokens of this vocabulary, so it is for another model: {}",
            text::some_of(&strange)
        ),
        repair,
        makes_chat_useless: false,
    }))
}

/// An error is a fault, which keeps the model from loading or the template from rendering.
pub(super) fn warnings(metadata: &Metadata) -> Result<Vec<Warning>, String> {
    let tokenizer = Tokenizer::new(metadata)?;
    let vocabulary = &tokenizer.vocabulary;
    let template = ChatTemplate::of(metadata)?;
    let (format, formats_end) = Format::fitting(&tokenizer).unzip();
    let mut warnings = Vec::new();

    if let Some(template) = &template {
        let repair = format.map_or(Repair::FromOriginal, |format| Repair::Template(format.name));
        warnings.extend(in_template(&tokenizer, template, repair)?);
    }
    let sound_template = template.filter(|_| warnings.is_empty());
    let end_of_turn = sound_template.and_then(|template| template.end_of_turn(&tokenizer));

    let named = |id: Token| format!("{id} ({:?})", tokenizer.spell(&[id]));
    let right_end = end_of_turn.or(formats_end);
    let right_end = right_end.or_else(|| END_TEXTS.iter().find_map(|text| tokenizer.special(text)));
    for key in ["eos", "eot"].map(token_key) {
        let is_plain = |&id: &Token| matches!(vocabulary.kind(id), Kind::Normal | Kind::Byte);
        // Without types, all tokens look plain.
        let has_types = metadata.get("tokenizer.ggml.token_type").is_some();
        if let Some(id) = metadata.optional(&key)?.filter(|id| has_types && is_plain(id)) {
            warnings.push(Warning {
                problem: format!(
                    "{key} is {}, which is plain text, so a reply ends wherever it comes",
                    named(id)
                ),
                repair: right_end.map_or(Repair::FromOriginal, |id| Repair::SetToken { key, id }),
                makes_chat_useless: false,
            });
        }
    }

    let never_ends = |&id: &Token| !vocabulary.ends_generation(id) && vocabulary.text(id) != ONLY_AFTER_PAST_TURNS;
    if let Some(id) = end_of_turn.filter(never_ends) {
        let key = token_key("eot");
        warnings.push(Warning {
            problem: format!(
                "turns end with token {}, but that is no end token, so a reply runs on",
                named(id)
            ),
            repair: Repair::SetToken { key, id },
            makes_chat_useless: false,
        });
    }
    Ok(warnings)
}
