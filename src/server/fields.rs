//! The members of a request. Each is taken out as it is read, so that none can be left unnoticed.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json, json};

use super::json_limits::LimitedParser;
use super::refusal::Refusal;

/// They change no reply.
const HARMLESS: [&str; 11] = [
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "id_slot",
    "n_keep",
];

/// Settings that ggmill lacks, with the value at which they do nothing. Clients often send that.
fn idle_value(name: &str) -> Option<Json> {
    Some(match name {
        "typical_p" | "tfs_z" | "best_of" => json!(1),
        "mirostat" | "dry_multiplier" | "xtc_probability" | "dynatemp_range" | "top_a" | "min_keep" => json!(0),
        "top_n_sigma" => json!(-1),
        "grammar" | "suffix" => json!(""),
        "lora" => json!([]),
        "modalities" => json!(["text"]),
        "timings_per_token" | "post_sampling_probs" | "return_progress" => json!(false),
        _ => return None,
    })
}

/// They only tune one of those settings.
fn is_tuning(name: &str) -> bool {
    let families = ["mirostat_", "dry_", "xtc_", "dynatemp_"];
    families.iter().any(|family| name.starts_with(family))
}

pub(super) struct Fields {
    /// From the top of the request, with a dot at its end.
    path: String,
    members: Map<String, Json>,
}

impl Fields {
    pub fn parse(body: &[u8], max_values: usize) -> Result<Self, Refusal> {
        let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let members = LimitedParser::new(max_values).parse_object(text);
        let members = members.map_err(|problem| Refusal::invalid(400, format!("the body {problem}")))?;
        let path = String::new();
        Ok(Self { path, members })
    }

    /// `value` is what the request has at `path`.
    pub fn of(path: &str, value: Json) -> Result<Self, Refusal> {
        let Json::Object(members) = value else {
            return Err(Refusal::field(path, "expected an object"));
        };
        let path = format!("{path}.");
        Ok(Self { path, members })
    }

    pub fn refuse(&self, name: &str, problem: impl Display) -> Refusal {
        Refusal::field(&format!("{}{name}", self.path), problem)
    }

    /// Null counts as absent.
    pub fn any(&mut self, name: &str) -> Option<Json> {
        self.members.shift_remove(name).filter(|value| !value.is_null())
    }

    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Refusal> {
        let value = self.any(name).map(serde_json::from_value).transpose();
        value.map_err(|error| self.refuse(name, error))
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Refusal> {
        self.optional(name)?.ok_or_else(|| self.refuse(name, "it is missing"))
    }

    pub fn flag(&mut self, name: &str, default: bool) -> Result<bool, Refusal> {
        Ok(self.optional(name)?.unwrap_or(default))
    }

    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, Refusal>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        let Some(value) = self.any(name) else { return Ok(None) };
        let number = T::deserialize(&value).ok().filter(|number| range.contains(number));
        let (least, most) = (range.start(), range.end());
        let kind = if T::deserialize(json!(0.5)).is_ok() {
            ""
        } else {
            "whole "
        };
        let problem = || {
            self.refuse(
                name,
                format!("expected a {kind}number from {least} to {most}, not {value}"),
            )
        };
        number.map(Some).ok_or_else(problem)
    }

    /// A count for which -1 means no limit, which is the inner `None`.
    pub fn limit(&mut self, name: &str) -> Result<Option<Option<usize>>, Refusal> {
        let count = self.within(name, -1..=i64::from(u32::MAX))?;
        Ok(count.map(|count| usize::try_from(count).ok()))
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>, Refusal> {
        let path = format!("{}{name}", self.path);
        self.any(name).map(|value| Self::of(&path, value)).transpose()
    }

    pub fn required_object(&mut self, name: &str) -> Result<Self, Refusal> {
        self.object(name)?.ok_or_else(|| self.refuse(name, "it is missing"))
    }

    /// The objects in the list `items`, which was the member `name`.
    pub fn each_of(&self, name: &str, items: Vec<Json>) -> Result<Vec<Self>, Refusal> {
        let item = |(index, value)| Self::of(&format!("{}{name}[{index}]", self.path), value);
        items.into_iter().enumerate().map(item).collect()
    }

    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>, Refusal> {
        let items = self.optional(name)?.unwrap_or_default();
        self.each_of(name, items)
    }

    /// Refuses what has not been read, unless it could not change the reply.
    pub fn finish(self) -> Result<(), Refusal> {
        let is_same = |a: &Json, b: &Json| a == b || (a.is_number() && a.as_f64() == b.as_f64());
        for (name, value) in self.members.iter().filter(|(_, value)| !value.is_null()) {
            match idle_value(name) {
                Some(idle) if is_same(value, &idle) => {}
                Some(idle) => return Err(self.refuse(name, format!("it is not supported, except as {idle}"))),
                None if HARMLESS.contains(&name.as_str()) || is_tuning(name) => {}
                None => return Err(self.refuse(name, "this route has no such field")),
            }
        }
        Ok(())
    }
}
