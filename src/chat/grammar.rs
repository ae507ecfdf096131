//! Writes the grammar for constrained decoding, when a reply must match a JSON schema or call a tool.
//!
//! The server turns a request's response format and tools into a [`OutputConstraints`]. This file turns that into grammar text in
//! the Lark dialect of the llguidance library, which the server compiles and uses to mask the logits. The grammar lets
//! a reasoning model think freely before the constrained answer. The rules for each tool-call syntax are in `calls`.
//!
//! An "expression" here is a piece of Lark text that can stand on the right side of a rule: a rule's name, a
//! `"literal"`, a `/regex/`, or a combination of those.

use std::time::{Duration, Instant};

use serde_json::Value as Json;

use super::ChatTemplate;
use super::calls::{Syntax, Tool};
use super::markers::Delimiters;
use super::schema_limits::{SchemaLimits, unexpanded_size};
use super::thought::{self, REASONING_FORMATS, ReasoningParser};
use crate::common::text;
use crate::tokenizer::{Token, Tokenizer};

/// The size limit for the text of a grammar.
const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// The time limit for writing a grammar. Gemma 4's syntax unrolls recursive schemas, which [`SchemaLimits`] does not
/// account for.
const MAX_TIME: Duration = Duration::from_secs(2);
/// The limit on JSON values that are copied when each parameter of a tool gets its own copy of the tool's `$defs`.
const MAX_COPIED_VALUES: usize = 1 << 20;
/// This regular expression matches any text, newlines included.
const ANY_TEXT: &str = r"(.|\n)*";
/// This expression allows up to two newlines. The bound keeps a model from generating white space forever.
const OPTIONAL_NEWLINES: &str = r"/\n{1,2}/?";

/// The constraints that a request puts on the model's answer. If both are given, the answer may satisfy either, unless
/// a tool call is required.
pub(crate) struct OutputConstraints {
    /// The JSON schema that the answer must match.
    pub schema: Option<Json>,
    /// The tool calls that the answer may or must consist of.
    pub calls: Option<ToolCallConstraints>,
}

/// The constraints on the tool calls in an answer.
pub(crate) struct ToolCallConstraints {
    /// The syntax in which this model writes a call.
    pub syntax: Syntax,
    /// The tools that may be called.
    pub tools: Vec<Tool>,
    /// Whether the answer must be a call, as with `tool_choice: "required"`.
    pub is_required: bool,
    /// Whether the answer may have more than one call, as with `parallel_tool_calls`.
    pub allows_parallel_calls: bool,
}

impl OutputConstraints {
    /// Returns every JSON schema in the constraints: the answer's own, and the parameters of each tool.
    pub fn schemas(&self) -> impl Iterator<Item = &Json> {
        let mut schemas = Vec::new();
        if let Some(schema) = &self.schema {
            schemas.push(schema);
        }
        if let Some(calls) = &self.calls {
            schemas.extend(calls.tools.iter().map(|tool| &tool.parameters));
        }
        schemas.into_iter()
    }

    /// Writes the Lark grammar of the reply to `prompt`. The chat `template` shows whether reasoning may come before
    /// the answer. Without one, as in a plain completion, the constraints apply from the first token.
    pub fn grammar(
        &self,
        tokenizer: &Tokenizer,
        template: Option<&ChatTemplate>,
        prompt: &[Token],
    ) -> Result<String, String> {
        let mut builder = GrammarBuilder::new();
        let reasoning = match template {
            Some(template) => builder.reasoning(template, &thought::prompt_tail(tokenizer, prompt)),
            None => String::new(),
        };

        let must_call = self.calls.as_ref().is_some_and(|calls| calls.is_required);
        let mut answers = Vec::new();
        if let Some(schema) = &self.schema
            && !must_call
        {
            answers.push(builder.json(schema));
        }
        if let Some(calls) = &self.calls {
            if calls.syntax == Syntax::Tagged {
                check_copied_definitions(&calls.tools)?;
            }
            let allows_free_text = !must_call && self.schema.is_none();
            answers.push(builder.tool_calls(calls, allows_free_text));
        }

        if let Some(error) = builder.schema_error {
            return Err(error);
        }
        if builder.is_over_limit() {
            let size = text::size(MAX_GRAMMAR_BYTES as u64);
            let seconds = MAX_TIME.as_secs();
            return Err(format!(
                "its grammar is over the limit of {size}, or of {seconds} s to write"
            ));
        }
        Ok(format!(
            "start: {reasoning} ({})\n{}",
            answers.join(" | "),
            builder.rules
        ))
    }
}

/// Rejects tools whose `$defs` would be copied too often. [`Syntax::Tagged`] compiles each alternative of each
/// parameter as a schema of its own, and each of those carries a copy of the definitions.
fn check_copied_definitions(tools: &[Tool]) -> Result<(), String> {
    let mut copied_values = 0;
    for tool in tools {
        let schema = &tool.parameters;
        let definitions_size = unexpanded_size(&schema["$defs"]) + unexpanded_size(&schema["definitions"]);
        let Some(properties) = schema["properties"].as_object() else {
            continue;
        };
        for parameter in properties.values() {
            let parameter = tool.resolve_ref(parameter);
            let mut copies = 1;
            for keyword in ["anyOf", "oneOf", "type"] {
                if let Some(alternatives) = parameter[keyword].as_array() {
                    copies = copies.max(alternatives.len());
                }
            }
            copied_values += definitions_size * copies;
        }
    }
    if copied_values > MAX_COPIED_VALUES {
        return Err(format!(
            "its definitions, once for each argument, are over the limit of {MAX_COPIED_VALUES} values"
        ));
    }
    Ok(())
}

/// Returns an expression that matches exactly `text`. Lark's string literals have the syntax of JSON's.
pub(super) fn literal(text: &str) -> String {
    Json::from(text).to_string()
}

/// Escapes `text` so that it matches itself inside a Lark `/regex/`.
fn escape_for_regex(text: &str) -> String {
    regex::escape(text).replace('/', r"\/").replace('\n', r"\n")
}

/// Collects the rules of a grammar, which are named `r1`, `r2` and so on.
///
/// Its methods do not fail. Once a limit is exceeded they return placeholders, and [`OutputConstraints::grammar`] reports the
/// error at the end.
pub(super) struct GrammarBuilder {
    /// The rules so far, one on each line.
    rules: String,
    rule_count: usize,
    /// Each embedded schema is checked again here, although the caller has checked the tools. A parameter's schema is
    /// compiled apart from its tool's, so its references may resolve to something else.
    schema_limits: SchemaLimits,
    /// The error of the first schema that exceeded a limit.
    schema_error: Option<String>,
    deadline: Instant,
}

impl GrammarBuilder {
    fn new() -> Self {
        Self {
            rules: String::new(),
            rule_count: 0,
            schema_limits: SchemaLimits::default(),
            schema_error: None,
            deadline: Instant::now() + MAX_TIME,
        }
    }

    /// Whether a schema, the grammar's size or the time has exceeded its limit, so that further work is wasted.
    pub fn is_over_limit(&self) -> bool {
        self.schema_error.is_some() || self.rules.len() > MAX_GRAMMAR_BYTES || Instant::now() > self.deadline
    }

    /// Reserves a name for a rule. A recursive rule needs its name before it can be passed to [`Self::define`].
    pub fn new_rule_name(&mut self) -> String {
        self.rule_count += 1;
        format!("r{}", self.rule_count)
    }

    /// Adds the rule `name: expression`.
    pub fn define(&mut self, name: &str, expression: &str) {
        self.rules += &format!("{name}: {expression}\n");
    }

    /// Adds a rule that matches `expression`, and returns its name.
    pub fn rule(&mut self, expression: &str) -> String {
        let name = self.new_rule_name();
        self.define(&name, expression);
        name
    }

    /// Adds a rule that matches any text up to and including the first occurrence of `end`, and returns its name.
    pub fn text_until(&mut self, end: &str) -> String {
        let name = self.new_rule_name();
        // The `lazy` attribute makes llguidance end the match as early as it can.
        self.define(
            &format!("{name}[lazy]"),
            &format!("/{ANY_TEXT}{}/", escape_for_regex(end)),
        );
        name
    }

    /// Adds a rule that matches the JSON values which fit `schema`, and returns its name.
    pub fn json(&mut self, schema: &Json) -> String {
        if self.is_over_limit() {
            return String::new();
        }
        if let Err(error) = self.schema_limits.check(schema) {
            self.schema_error = Some(error);
            return String::new();
        }
        let mut schema = Json::Object(schema.as_object().cloned().unwrap_or_default());
        // This pattern leaves room for indentation, but not for endless white space.
        schema["x-guidance"] = serde_json::json!({"whitespace_pattern": r" |\n[ \t]{0,20}"});
        self.rule(&format!("%json {schema}"))
    }

    /// Returns an expression for the reasoning that may come before the answer, which is empty if there can be none.
    /// `prompt_tail` is the end of the prompt, where the template may have opened a reasoning block or closed one.
    fn reasoning(&mut self, template: &ChatTemplate, prompt_tail: &str) -> String {
        if let Some(format) = ReasoningParser::after_text(prompt_tail).open_reasoning() {
            return format!("{} {OPTIONAL_NEWLINES}", self.text_until(format.closing));
        }
        let format_in_template = REASONING_FORMATS
            .iter()
            .find(|format| template.source.contains(format.opening));
        let Some(format) = format_in_template else {
            return String::new();
        };
        if prompt_tail.ends_with(format.closing) {
            return String::new();
        }
        let block = format!(
            "{} {} {OPTIONAL_NEWLINES}",
            literal(format.opening),
            self.text_until(format.closing)
        );
        match format.direct_answer_opening {
            Some(marker) => format!("({block} | {})", literal(marker)),
            None => format!("({block})?"),
        }
    }

    /// Returns an expression for an answer that consists of tool calls. With `allows_free_text`, the model may also
    /// write any text before the calls or instead of them.
    fn tool_calls(&mut self, calls: &ToolCallConstraints, allows_free_text: bool) -> String {
        let bodies: Vec<String> = calls
            .tools
            .iter()
            .map(|tool| calls.syntax.call_expression(self, tool))
            .collect();
        let body = self.rule(&bodies.join(" | "));

        let Some(Delimiters { opening, closing }) = calls.syntax.delimiters() else {
            // With no delimiters, an answer that starts with `{` must be a call, so free text starts with anything
            // else.
            if allows_free_text {
                return format!(r"{body} | /[^{{\s]{ANY_TEXT}/");
            }
            return body;
        };
        let body_and_closing = self.rule(&format!("{body} {}", literal(closing)));
        let further_calls = if calls.allows_parallel_calls {
            format!("({OPTIONAL_NEWLINES} {} {body_and_closing})*", literal(opening))
        } else {
            String::new()
        };
        if allows_free_text {
            let text_and_opening = self.text_until(opening);
            format!("{text_and_opening} {body_and_closing} {further_calls} | /{ANY_TEXT}/")
        } else {
            format!("{} {body_and_closing} {further_calls}", literal(opening))
        }
    }
}
