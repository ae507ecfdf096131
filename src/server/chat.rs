//! Reads a conversation: `/v1/chat/completions` and `/apply-template`.

use std::sync::Arc;

use serde_json::{Map, Value as Json, json};

use super::Service;
use super::choices::Choice;
use super::constraint::GrammarRequest;
use super::fields::Fields;
use super::forms::{self, Envelope};
use super::generation::GenerationRequest;
use super::json_limits::{LimitedParser, MAX_VALUES, bytes_in_memory};
use super::lazy_json::LazyJson;
use super::refusal::Refusal;
use super::settings::{MAX_ALTERNATIVES, Settings};
use super::tools::{self, Tools};
use crate::chat::calls::{CallParser, Syntax};
use crate::chat::grammar::Demand;
use crate::chat::schema_limits::SchemaLimits;
use crate::chat::thought::Splitter;
use crate::chat::{ChatTemplate, Message};

fn read_content(message: &mut Fields) -> Result<Option<String>, Refusal> {
    let parts = match message.any("content") {
        None => return Ok(None),
        Some(Json::String(text)) => return Ok(Some(text)),
        Some(Json::Array(parts)) => message.each_of("content", parts)?,
        Some(_) => return Err(message.refuse("content", "expected a string or a list of parts")),
    };
    let text = |mut part: Fields| match part.required::<String>("type")?.as_str() {
        "text" => part.required::<String>("text"),
        _ => Err(part.refuse("type", "only text is supported")),
    };
    Ok(Some(
        parts.into_iter().map(text).collect::<Result<Vec<_>, _>>()?.join("\n"),
    ))
}

/// Templates expect the arguments as an object.
fn read_call(mut call: Fields, parser: &mut LimitedParser) -> Result<Json, Refusal> {
    let id: Option<String> = call.optional("id")?;
    let mut function = tools::function_of(call)?;
    let name: String = function.required("name")?;
    let arguments = match function.any("arguments").filter(|arguments| arguments != "") {
        None => Ok(Map::new()),
        Some(Json::Object(arguments)) => Ok(arguments),
        Some(Json::String(text)) => parser.parse_object(text.as_bytes()),
        Some(_) => Err("is not a JSON object".into()),
    };
    let arguments = arguments.map_err(|problem| function.refuse("arguments", format!("it {problem}")))?;
    Ok(json!({"id": id.unwrap_or_default(), "type": "function", "function": {"name": name, "arguments": arguments}}))
}

/// `parser` reads the arguments of calls, which are JSON within a string.
fn read_message(mut fields: Fields, parser: &mut LimitedParser) -> Result<Message, Refusal> {
    let role = match fields.required::<String>("role")?.as_str() {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        "tool" => "tool",
        _ => return Err(fields.refuse("role", "expected system, developer, user, assistant or tool")),
    };
    let content = read_content(&mut fields)?.or((role == "assistant").then(String::new));
    let mut message = Message::new(role, content.ok_or_else(|| fields.refuse("content", "it is missing"))?);
    message.reasoning_content = fields.optional("reasoning_content")?.or(fields.optional("reasoning")?);
    let calls = fields
        .objects("tool_calls")?
        .into_iter()
        .map(|call| read_call(call, parser));
    let calls = calls.collect::<Result<Vec<_>, _>>()?;
    if !calls.is_empty() {
        message.more.insert("tool_calls".into(), calls.into());
    }
    for name in ["name", "tool_call_id"] {
        let text: Option<String> = fields.optional(name)?;
        message.more.extend(text.map(|text| (name.into(), text.into())));
    }
    // Clients send back whole replies, so other members are let pass, unless they say something.
    match ["function_call", "audio"]
        .into_iter()
        .find(|name| fields.any(name).is_some())
    {
        Some(name) => Err(fields.refuse(name, "it is not supported")),
        None => Ok(message),
    }
}

/// All that decides the prompt.
struct Conversation {
    template: ChatTemplate,
    messages: Vec<Message>,
    /// The words of a last turn by the assistant, which the reply goes on from.
    begun: String,
    tools: Tools,
}

impl Conversation {
    fn read(service: &Service, fields: &mut Fields) -> Result<Self, Refusal> {
        let mut parser = LimitedParser::new(MAX_VALUES);
        let messages = fields
            .objects("messages")?
            .into_iter()
            .map(|message| read_message(message, &mut parser));
        let mut messages = messages.collect::<Result<Vec<_>, _>>()?;
        let begun = messages.pop_if(|last| last.role == "assistant" && !last.more.contains_key("tool_calls"));
        if messages.is_empty() {
            return Err(fields.refuse("messages", "expected a list with a message to reply to"));
        }
        let thought = begun.as_ref().and_then(|last| last.reasoning_content.as_ref());
        if thought.is_some_and(|thought| !thought.is_empty()) {
            let problem =
                "a last turn by the assistant is continued from its content, and cannot have reasoning_content";
            return Err(fields.refuse("messages", problem));
        }
        let mut tools = Tools::read(fields)?;
        let template = match tools.is_empty() {
            true => &service.config.template,
            false => &service.config.tool_template,
        };
        let mut template = template.clone().ok_or_else(|| {
            let problem = "the model has no chat template; use /v1/completions, or start with --chat-template-file";
            fields.refuse("messages", problem)
        })?;
        template.variables.extend(read_variables(fields)?);
        if !tools.is_empty() {
            template
                .variables
                .insert("tools".into(), std::mem::take(&mut tools.as_given).into());
        }
        Ok(Self {
            template,
            messages,
            begun: begun.map(|message| message.content).unwrap_or_default(),
            tools,
        })
    }
}

fn read_variables(fields: &mut Fields) -> Result<Map<String, Json>, Refusal> {
    let mut variables = Map::new();
    if let Some(effort) = fields.optional::<String>("reasoning_effort")? {
        variables.insert("enable_thinking".into(), json!(effort != "none"));
        variables.insert("reasoning_effort".into(), json!(effort));
    }
    let thinks: Option<bool> = fields.optional("enable_thinking")?;
    variables.extend(thinks.map(|thinks| ("enable_thinking".into(), json!(thinks))));
    variables.extend(
        fields
            .optional::<Map<String, Json>>("chat_template_kwargs")?
            .unwrap_or_default(),
    );
    match variables.get("enable_thinking") {
        None | Some(Json::Bool(_)) => Ok(variables),
        Some(_) => Err(fields.refuse("chat_template_kwargs.enable_thinking", "expected true or false")),
    }
}

/// The other fields of a chat request are let pass, since they do not change the prompt.
pub(super) fn apply_template(service: &Service, mut fields: Fields) -> Result<LazyJson, Refusal> {
    let conversation = Conversation::read(service, &mut fields)?;
    let open_reply = fields.flag("add_generation_prompt", true)?;
    let text = conversation
        .template
        .render(&service.engine.tokenizer, &conversation.messages, open_reply)
        .map_err(|problem| fields.refuse("messages", problem))?;
    service.text_reply("prompt", text + &conversation.begun)
}

fn read_alternatives(fields: &mut Fields) -> Result<Option<usize>, Refusal> {
    let count = fields.within("top_logprobs", 0..=MAX_ALTERNATIVES)?;
    match fields.flag("logprobs", false)? {
        true => Ok(Some(count.unwrap_or(0))),
        false if count.unwrap_or(0) == 0 => Ok(None),
        false => Err(fields.refuse("top_logprobs", "it needs logprobs to be true")),
    }
}

fn read_splitting(service: &Service, fields: &mut Fields) -> Result<bool, Refusal> {
    match fields.optional::<String>("reasoning_format")?.as_deref() {
        None => Ok(service.config.defaults.splits_thoughts),
        Some("auto" | "deepseek") => Ok(true),
        Some("none") => Ok(false),
        Some(_) => Err(fields.refuse("reasoning_format", "expected auto, deepseek or none")),
    }
}

pub(super) fn order(service: &Service, mut fields: Fields) -> Result<GenerationRequest, Refusal> {
    let tokenizer = &service.engine.tokenizer;
    let Conversation {
        mut template,
        messages,
        begun,
        tools,
    } = Conversation::read(service, &mut fields)?;
    let mut settings = Settings::read(service, &mut fields)?;
    settings.alternatives = read_alternatives(&mut fields)?;
    // As in llama-server, the flag wins.
    let thought_budget = fields.limit("thinking_budget_tokens")?.flatten();
    settings.thought_budget = service.config.defaults.thought_budget.or(thought_budget);
    let splits_thoughts = read_splitting(service, &mut fields)?;
    let (schema_field, schema) = tools::read_schema(&mut fields)?.unzip();
    fields.finish()?;

    let syntax = Syntax::of(&template);
    if syntax.is_none() && !tools.is_empty() {
        let problem =
            "the chat template has no tool calls in a syntax that ggmill knows: Qwen's, Llama 3's or Gemma 4's";
        return Err(Refusal::field("tools", problem));
    }
    // Schemas are held to their limits before the costly work on the prompt.
    let calls = syntax.and_then(|syntax| tools.demand(syntax, schema.is_some()));
    let is_guided = schema.is_some() || calls.is_some();
    let callable: Arc<[_]> = tools.callable().into();
    let mut grammar = None;
    if is_guided {
        grammar = Some(GrammarRequest::new(
            schema_field.unwrap_or("tools"),
            Demand { schema, calls },
        )?);
    } else if syntax == Some(Syntax::Tagged) {
        // Calls in this syntax are read with the help of their schemas, even where nothing is enforced.
        for tool in &*callable {
            let checked = SchemaLimits::default().check(&tool.parameters);
            checked.map_err(|problem| Refusal::field("tools", problem))?;
        }
    }
    settings.held_bytes = callable
        .iter()
        .map(|tool| tool.name.len() + bytes_in_memory(&tool.parameters))
        .sum();
    settings.opening_bytes = begun.len();

    // A template may leave out earlier turns, but not the one to reply to.
    if let Some(last) = messages.last() {
        service.check_length("messages", &last.content)?;
    }
    let text = template.shielded_text(tokenizer, &messages);
    let text = text.map_err(|problem| Refusal::field("messages", problem))?;
    let thoughts = Splitter::after_text(&text);
    let prompt = service.encoded_prompt("messages", &(text + &tokenizer.shield(&begun)))?;
    settings.thoughts.insert(thoughts.clone()).push(&begun);

    if !begun.is_empty() && (is_guided || thoughts.open_thought().is_some()) {
        let problem =
            "the assistant's last turn cannot be continued under a schema, a required call or an open thought";
        return Err(Refusal::field("messages", problem));
    }
    template.variables.clear();
    settings.grammar = grammar.map(|grammar| grammar.after(template, &prompt));

    let finder = syntax
        .filter(|_| !callable.is_empty())
        .map(|syntax| CallParser::new(syntax, callable));
    let form = forms::Chat(Envelope::new(service, &settings));
    settings.order(service, std::slice::from_ref(&prompt), Box::new(form), |_| {
        let mut choice = Choice::new(&prompt);
        choice.thoughts = splits_thoughts.then(|| thoughts.clone());
        choice.calls = finder.clone();
        choice.add_text(&begun, false);
        choice
    })
}
