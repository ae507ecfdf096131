//! `ggmill diff`

use std::path::PathBuf;

use serde_json::{Map, json};

use super::Outcome;
use super::format::{describe, row, shape, table};
use super::loading::Loading;
use super::options::Threads;
use super::terminal::{self, Form};
use crate::common::error::Result;
use crate::common::text;
use crate::gguf::Value;
use crate::inspect::Differences;
use crate::source::Tensor;

/// Show how two models differ: their keys, and each tensor's type and error
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ggmill diff smol-f16.gguf smol.gguf")]
pub(super) struct Args {
    /// The model that errors are measured against. Adapters apply to it alone
    a: PathBuf,
    /// The other model
    b: PathBuf,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    threads: Threads,
    #[command(flatten)]
    loading: Loading,
}

fn text(differences: &Differences) -> String {
    let value = |value: Option<&Value>| {
        value.map_or("(absent)".into(), |value| {
            format!("{} {}", value.value_type().name(), describe(value, false))
        })
    };
    let keys = differences
        .keys
        .iter()
        .map(|(key, [a, b])| row![format!("{key:.200}"), value(*a), value(*b)]);
    let side = |tensor: Option<&Tensor>| {
        tensor.map_or("(absent)".into(), |tensor| {
            format!("{} {}", tensor.ty, shape(&tensor.shape))
        })
    };
    let tensors = differences.tensors.iter().map(|tensor| {
        let errors = tensor.error.map(|error| {
            row![
                format!("{:.3e}", error.rms),
                format!("{:.3}%", 100.0 * error.relative),
                format!("{:.3e}", error.max)
            ]
        });
        [
            row![tensor.name, side(tensor.sides[0]), side(tensor.sides[1])],
            errors.unwrap_or_default(),
        ]
        .concat()
    });
    let key_count = keys.len();
    let tensor_count = tensors.len();
    let sections = [
        (key_count > 0).then(|| table("lll", [row!["Key", "A", "B"]].into_iter().chain(keys))),
        (tensor_count > 0).then(|| {
            table(
                "lllrrr",
                [row!["Tensor", "A", "B", "RMS error", "Relative", "Largest"]]
                    .into_iter()
                    .chain(tensors),
            )
        }),
        Some(format!(
            "{} and {} differ; {} the same",
            text::count(key_count, "key"),
            text::count(tensor_count, "tensor"),
            text::count(differences.equal_tensors, "tensor")
                + if differences.equal_tensors == 1 { " is" } else { " are" }
        )),
    ];
    Vec::from_iter(sections.into_iter().flatten()).join("\n\n")
}

fn json(differences: &Differences) -> serde_json::Value {
    let value = |value: Option<&Value>| value.map(|value| json!({"type": value.value_type().name(), "value": value}));
    let keys = differences
        .keys
        .iter()
        .map(|(key, [a, b])| (key.to_string(), json!({"a": value(*a), "b": value(*b)})));
    let side =
        |tensor: Option<&Tensor>| tensor.map(|tensor| json!({"type": tensor.ty.to_string(), "shape": tensor.shape}));
    let tensors = differences.tensors.iter().map(|it| {
        (
            it.name.into(),
            json!({"a": side(it.sides[0]), "b": side(it.sides[1]), "error": it.error}),
        )
    });
    json!({"metadata": Map::from_iter(keys), "tensors": Map::from_iter(tensors), "equal_tensors": differences.equal_tensors})
}

impl Args {
    pub fn run(self) -> Result<Outcome> {
        self.threads.apply()?;
        let a = self.loading.open(&self.a)?;
        let b = self.loading.open_without_adapters(&self.b)?;
        let differences = Differences::between([&a, &b]);
        self.form.show(text(&differences), &json(&differences))?;
        if let Some(rescaled) = [&b, &a].into_iter().find(|source| source.is_rescaled()) {
            terminal::note(&format!(
                "calibration rescaled the channels of {}, so these errors say nothing of its quality; `ggmill validate` measures that",
                rescaled.path.display()
            ));
        }
        Ok(Outcome::Done)
    }
}
