//! The handlers of the routes that take a conversation.
//!
//! `/v1/chat/completions` renders the chat template, tokenizes the prompt, and sets up any grammar and the parsing of
//! reasoning and tool calls. `/apply-template` only returns the rendered prompt.

use std::sync::Arc;

use super::Service;
use super::api_error::ApiError;
use super::choices::Choice;
use super::constraint::GrammarRequest;
use super::conversation::Conversation;
use super::fields::Fields;
use super::formats::{ChatFormat, FormatContext};
use super::generation::GenerationRequest;
use super::json_limits::estimated_heap_bytes;
use super::lazy_json::LazyJson;
use super::params::{GenerationParams, MAX_TOP_LOGPROBS};
use super::response_schema::ResponseSchema;
use super::tools::Tools;
use crate::chat::calls::{CallParser, Syntax, Tool};
use crate::chat::grammar::OutputConstraints;
use crate::chat::schema_limits::SchemaLimits;
use crate::chat::thought::ReasoningParser;
use crate::tokenizer::Token;

/// Answers `/apply-template` with `{"prompt": "..."}`. The other fields of a chat request are ignored instead of
/// rejected, since they do not change the prompt.
pub(super) fn apply_template(service: &Service, mut fields: Fields) -> Result<LazyJson, ApiError> {
    let conversation = Conversation::read(service, &mut fields)?;
    let add_generation_prompt = fields.bool_or("add_generation_prompt", true)?;
    let mut prompt = conversation
        .template
        .render(&service.engine.tokenizer, &conversation.messages, add_generation_prompt)
        .map_err(|problem| fields.error("messages", problem))?;
    prompt += &conversation.assistant_prefix;
    let reservation = service.memory.reserve(prompt.capacity())?;
    Ok(LazyJson::object(vec![("prompt", LazyJson::string(prompt))]).holding(reservation))
}

/// Parses a request to `/v1/chat/completions`.
pub(super) fn parse_request(service: &Service, mut fields: Fields) -> Result<GenerationRequest, ApiError> {
    let conversation = Conversation::read(service, &mut fields)?;
    let mut params = GenerationParams::read(service, &mut fields)?;
    params.top_logprobs = read_top_logprobs(&mut fields)?;
    // As in llama-server, the server's own reasoning budget overrides that of the request.
    let requested_budget = fields.limit_or("thinking_budget_tokens", None)?;
    params.reasoning_budget = service.config.defaults.reasoning_budget.or(requested_budget);
    let split_reasoning = read_split_reasoning(service, &mut fields)?;
    let response_schema = ResponseSchema::read(&mut fields)?;
    fields.reject_unknown()?;

    // Tools and schemas are checked first, because rendering and tokenizing the prompt costs more.
    let call_syntax = Syntax::of(&conversation.template);
    if call_syntax.is_none() && !conversation.tools.is_empty() {
        let problem =
            "the chat template has no tool calls in a syntax that ggmill knows: Qwen's, Llama 3's or Gemma 4's";
        return Err(ApiError::invalid_field("tools", problem));
    }
    let grammar = grammar_request(&conversation.tools, call_syntax, response_schema)?;
    let callable_tools: Arc<[Tool]> = conversation.tools.callable().into();
    if grammar.is_none() && call_syntax == Some(Syntax::Tagged) {
        // The parser of this syntax reads the tools' schemas, even where no grammar enforces them.
        check_tool_schemas(&callable_tools)?;
    }
    params.extra_bytes = callable_tools
        .iter()
        .map(|tool| tool.name.len() + estimated_heap_bytes(&tool.parameters))
        .sum();

    let (prompt, splitter) = render_prompt(service, &conversation)?;
    let Conversation {
        mut template,
        assistant_prefix,
        ..
    } = conversation;
    if !assistant_prefix.is_empty() && (grammar.is_some() || splitter.open_reasoning().is_some()) {
        let problem =
            "the assistant's last turn cannot be continued under a schema, a required call or an open thought";
        return Err(ApiError::invalid_field("messages", problem));
    }
    params.initial_text_bytes = assistant_prefix.len();

    // The decoder sees only generated text, so its splitter must already be past the assistant's prefix.
    let mut decoder_splitter = splitter.clone();
    decoder_splitter.push(&assistant_prefix);
    params.reasoning_splitter = Some(decoder_splitter);

    if let Some(grammar) = grammar {
        // The template is kept until the grammar is compiled, which does not need its variables. They may be large.
        template.variables.clear();
        params.grammar = Some(grammar.for_chat(template, &prompt));
    }
    let call_parser = match call_syntax {
        Some(syntax) if !callable_tools.is_empty() => Some(CallParser::new(syntax, callable_tools)),
        _ => None,
    };
    let format = ChatFormat {
        context: FormatContext::new(service, &params),
    };
    params.into_request(service, &[prompt], Box::new(format), |prompt| {
        let mut choice = Choice::new(prompt);
        if split_reasoning {
            choice.reasoning_splitter = Some(splitter.clone());
        }
        choice.call_parser = call_parser.clone();
        // The response repeats the assistant's prefix before the generated text.
        choice.push_text(&assistant_prefix, false);
        choice
    })
}

/// Reads `logprobs` and `top_logprobs`. Returns how many of the likeliest tokens to report at each position, or `None`
/// if no logprobs are wanted.
fn read_top_logprobs(fields: &mut Fields) -> Result<Option<usize>, ApiError> {
    let count = fields.number_in("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    if fields.bool_or("logprobs", false)? {
        return Ok(Some(count));
    }
    if count > 0 {
        return Err(fields.error("top_logprobs", "it needs logprobs to be true"));
    }
    Ok(None)
}

/// Reads `reasoning_format`. Returns true if reasoning goes to `reasoning_content`, and false if it stays in `content`.
fn read_split_reasoning(service: &Service, fields: &mut Fields) -> Result<bool, ApiError> {
    match fields.optional::<String>("reasoning_format")?.as_deref() {
        None => Ok(service.config.defaults.split_reasoning),
        Some("auto" | "deepseek") => Ok(true),
        Some("none") => Ok(false),
        Some(_) => Err(fields.error("reasoning_format", "expected auto, deepseek or none")),
    }
}

/// Returns the grammar that the response's schema and the tools call for, or `None` if sampling is unconstrained.
/// `call_syntax` is the way that the model writes tool calls, if ggmill knows it.
fn grammar_request(
    tools: &Tools,
    call_syntax: Option<Syntax>,
    response_schema: Option<ResponseSchema>,
) -> Result<Option<GrammarRequest>, ApiError> {
    let calls = call_syntax.and_then(|syntax| tools.calls_to_enforce(syntax, response_schema.is_some()));
    let (field, schema) = match response_schema {
        Some(ResponseSchema { field, schema }) => (field, Some(schema)),
        None if calls.is_some() => ("tools", None),
        None => return Ok(None),
    };
    Ok(Some(GrammarRequest::new(field, OutputConstraints { schema, calls })?))
}

/// Rejects any tool whose schema is over the limits on size and complexity.
fn check_tool_schemas(tools: &[Tool]) -> Result<(), ApiError> {
    for tool in tools {
        SchemaLimits::default()
            .check(&tool.parameters)
            .map_err(|problem| ApiError::invalid_field("tools", problem))?;
    }
    Ok(())
}

/// Renders and tokenizes the conversation, with the assistant's prefix at its end.
///
/// Also returns a reasoning splitter in the state at which the assistant's turn begins. That state depends on the
/// prompt, because some templates open the reasoning block themselves.
fn render_prompt(service: &Service, conversation: &Conversation) -> Result<(Arc<[Token]>, ReasoningParser), ApiError> {
    let tokenizer = &service.engine.tokenizer;
    // A template may leave out earlier messages but not the last, so only that one can be rejected before rendering.
    if let Some(last) = conversation.messages.last() {
        service.check_text_could_fit("messages", &last.content)?;
    }
    // The client's text is escaped, so that only the template's own text can become control tokens.
    let mut text = conversation
        .template
        .render_escaped(tokenizer, &conversation.messages, true)
        .map_err(|problem| ApiError::invalid_field("messages", problem))?;
    let splitter = ReasoningParser::after_text(&text);
    text += &tokenizer.escape_control_tokens(&conversation.assistant_prefix);
    Ok((service.prompt_from_text("messages", &text)?, splitter))
}
