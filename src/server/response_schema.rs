//! Parses the fields that ask for structured output: OpenAI's `response_format`, and llama-server's `json_schema`.
//! The chat and completion routes turn the resulting JSON schema into a grammar that constrains sampling.

use serde_json::{Value as Json, json};

use super::api_error::ApiError;
use super::fields::Fields;

/// The JSON schema that the generated text must match.
pub(super) struct ResponseSchema {
    /// The request's field that gave the schema, which an error about the schema blames.
    pub field: &'static str,
    pub schema: Json,
}

impl ResponseSchema {
    /// Takes both fields out of a request. Returns `None` if it asks for plain text.
    pub fn read(fields: &mut Fields) -> Result<Option<Self>, ApiError> {
        let top_level = fields.raw_object("json_schema")?.map(|schema| Self {
            field: "json_schema",
            schema,
        });
        let Some(mut format) = fields.optional_object("response_format")? else {
            return Ok(top_level);
        };
        let format_type: String = format.required("type")?;
        if format_type == "text" {
            return Ok(top_level);
        }
        if top_level.is_some() {
            return Err(fields.error("json_schema", "it cannot go with response_format"));
        }
        // Either type may have its schema right beside it. OpenAI's own place for it is `json_schema.schema`.
        let schema = match format_type.as_str() {
            "json_object" => format.raw_object("schema")?.unwrap_or(json!({"type": "object"})),
            "json_schema" => match format.raw_object("schema")? {
                Some(schema) => schema,
                None => Json::Object(format.required_object("json_schema")?.required("schema")?),
            },
            _ => return Err(format.error("type", "expected text, json_object or json_schema")),
        };
        Ok(Some(Self {
            field: "response_format",
            schema,
        }))
    }
}
