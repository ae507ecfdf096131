//! Reads requests to continue a text: `/v1/completions` and `/completion`.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value as Json;

use super::choices::Choice;
use super::constraint::GrammarRequest;
use super::fields::Fields;
use super::forms::{self, Envelope};
use super::generation::GenerationRequest;
use super::refusal::Refusal;
use super::settings::{MAX_ALTERNATIVES, Settings};
use super::{Service, tools};
use crate::chat::grammar::Demand;
use crate::tokenizer::Token;

type Prompts = Vec<Arc<[Token]>>;

fn read_prompts(service: &Service, fields: &mut Fields, settings: &Settings) -> Result<Prompts, Refusal> {
    let given = fields
        .any("prompt")
        .ok_or_else(|| fields.refuse("prompt", "it is missing"))?;
    let prompts = match &given {
        Json::Array(items) if items.first().is_some_and(|first| !first.is_number()) => items,
        only => std::slice::from_ref(only),
    };
    settings.check_prompt_count(prompts.len())?;
    let malformed = |_| fields.refuse("prompt", "expected a string, a list of token ids, or a list of those");
    let tokens = |prompt: &Json| match prompt {
        Json::String(text) => service.encoded_prompt("prompt", text),
        // Nothing is added to token ids.
        ids => service.checked_prompt("prompt", Vec::deserialize(ids).map_err(malformed)?),
    };
    prompts.iter().map(tokens).collect()
}

fn read(service: &Service, fields: &mut Fields) -> Result<(Settings, Prompts), Refusal> {
    let mut settings = Settings::read(service, fields)?;
    let prompts = read_prompts(service, fields, &settings)?;
    let native_count = fields
        .within("n_probs", 0..=MAX_ALTERNATIVES)?
        .filter(|&count| count > 0);
    settings.alternatives = fields.within("logprobs", 0..=MAX_ALTERNATIVES)?.or(native_count);
    if let Some((field, schema)) = tools::read_schema(fields)? {
        let demand = Demand {
            schema: Some(schema),
            calls: None,
        };
        settings.grammar = Some(GrammarRequest::new(field, demand)?);
    }
    Ok((settings, prompts))
}

pub(super) fn order(service: &Service, mut fields: Fields) -> Result<GenerationRequest, Refusal> {
    let (mut settings, prompts) = read(service, &mut fields)?;
    let echoes = fields.flag("echo", false)?;
    fields.finish()?;
    settings.scores_prompt = echoes;
    if echoes {
        settings.opening_bytes = prompts.iter().map(|prompt| service.most_bytes_of(prompt)).sum();
    }
    let envelope = Envelope::new(service, &settings);
    settings.order(
        service,
        &prompts,
        Box::new(forms::Text { envelope, echoes }),
        |prompt| {
            let mut choice = Choice::new(&prompts[prompt]);
            if echoes {
                choice.add_text(&service.engine.tokenizer.spell(&prompts[prompt]), false);
            }
            choice
        },
    )
}

pub(super) fn native_order(service: &Service, mut fields: Fields) -> Result<GenerationRequest, Refusal> {
    let (settings, prompts) = read(service, &mut fields)?;
    let form = forms::Native {
        envelope: Envelope::new(service, &settings),
        settings: forms::settings(settings.sampling, settings.seed, settings.limit),
        returns_tokens: fields.flag("return_tokens", false)?,
    };
    fields.finish()?;
    settings.order(service, &prompts, Box::new(form), |prompt| {
        Choice::new(&prompts[prompt])
    })
}
