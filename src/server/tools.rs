//! Reads the fields that say what form an answer takes: `tools` with their kin, and `response_format`.

use serde_json::{Value as Json, json};

use super::fields::Fields;
use super::refusal::Refusal;
use crate::chat::calls::{Syntax, Tool};
use crate::chat::grammar::Calls;

fn read_object(fields: &mut Fields, name: &str) -> Result<Option<Json>, Refusal> {
    match fields.any(name) {
        Some(value) if !value.is_object() => Err(fields.refuse(name, "expected an object")),
        object => Ok(object),
    }
}

/// The JSON schema that the answer must fit, and the field that gave it.
pub(super) fn read_schema(fields: &mut Fields) -> Result<Option<(&'static str, Json)>, Refusal> {
    let native = read_object(fields, "json_schema")?.map(|schema| ("json_schema", schema));
    let Some(mut format) = fields.object("response_format")? else {
        return Ok(native);
    };
    let schema = match format.required::<String>("type")?.as_str() {
        "text" => return Ok(native),
        _ if native.is_some() => return Err(fields.refuse("json_schema", "it cannot go with response_format")),
        "json_object" => read_object(&mut format, "schema")?,
        "json_schema" => match read_object(&mut format, "schema")? {
            None => Some(Json::Object(format.required_object("json_schema")?.required("schema")?)),
            given => given,
        },
        _ => return Err(format.refuse("type", "expected text, json_object or json_schema")),
    };
    Ok(Some(("response_format", schema.unwrap_or(json!({"type": "object"})))))
}

enum Choice {
    None,
    Auto,
    Required,
    Named(String),
}

pub(super) struct Tools {
    /// As the template gets them.
    pub as_given: Vec<Json>,
    /// Each with whether its arguments must fit its schema even where the model is free not to call.
    all: Vec<(Tool, bool)>,
    choice: Choice,
    may_be_several: bool,
}

/// The `function` of a tool, a call or a choice.
pub(super) fn function_of(mut fields: Fields) -> Result<Fields, Refusal> {
    match fields.optional::<String>("type")?.as_deref() {
        None | Some("function") => fields.required_object("function"),
        Some(_) => Err(fields.refuse("type", "only function is supported")),
    }
}

fn read_tool(fields: Fields) -> Result<(Tool, bool), Refusal> {
    let mut function = function_of(fields)?;
    let name: String = function.required("name")?;
    if name.is_empty() || name.contains(|c: char| c.is_whitespace() || "<>{}\"".contains(c)) {
        return Err(function.refuse("name", "expected one word"));
    }
    let mut parameters = read_object(&mut function, "parameters")?.unwrap_or(json!({"properties": {}}));
    parameters["type"] = json!("object");
    // A model that is made to call would otherwise be free to invent arguments.
    if parameters.get("properties").is_some() && parameters.get("additionalProperties").is_none() {
        parameters["additionalProperties"] = json!(false);
    }
    Ok((Tool { name, parameters }, function.flag("strict", false)?))
}

impl Tools {
    pub fn read(fields: &mut Fields) -> Result<Self, Refusal> {
        let as_given: Vec<Json> = fields.optional("tools")?.unwrap_or_default();
        let all = fields.each_of("tools", as_given.clone())?.into_iter().map(read_tool);
        let all = all.collect::<Result<Vec<_>, _>>()?;
        let choice = match fields.any("tool_choice").unwrap_or(json!("auto")) {
            word if word == "none" => Choice::None,
            word if word == "auto" => Choice::Auto,
            word if word == "required" => Choice::Required,
            named @ Json::Object(_) => Choice::Named(function_of(Fields::of("tool_choice", named)?)?.required("name")?),
            _ => return Err(fields.refuse("tool_choice", "expected none, auto, required or a function")),
        };
        let is_possible = match &choice {
            Choice::Required => !all.is_empty(),
            Choice::Named(name) => all.iter().any(|(tool, _)| tool.name == *name),
            Choice::None | Choice::Auto => true,
        };
        if !is_possible {
            return Err(fields.refuse("tool_choice", "tools has no such function"));
        }
        Ok(Self {
            as_given,
            all,
            choice,
            may_be_several: fields.flag("parallel_tool_calls", true)?,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Those that the model may call.
    pub fn callable(&self) -> Vec<Tool> {
        self.allowed().map(|(tool, _)| tool.clone()).collect()
    }

    fn allowed(&self) -> impl Iterator<Item = &(Tool, bool)> {
        self.all.iter().filter(|(tool, _)| match &self.choice {
            Choice::None => false,
            Choice::Named(name) => tool.name == *name,
            Choice::Auto | Choice::Required => true,
        })
    }

    /// What sampling must keep to. `None` if calls are left to the model, and there is no other reason for a grammar.
    pub fn demand(&self, syntax: Syntax, has_schema: bool) -> Option<Calls> {
        let is_required = matches!(self.choice, Choice::Required | Choice::Named(_));
        let is_any_strict = self.allowed().any(|&(_, is_strict)| is_strict);
        let is_needed = is_required || is_any_strict || has_schema || !self.may_be_several;
        let tools = self.callable();
        (is_needed && !tools.is_empty()).then_some(Calls {
            syntax,
            tools,
            is_required,
            may_be_several: self.may_be_several && !matches!(self.choice, Choice::Named(_)),
        })
    }
}
