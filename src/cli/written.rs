//! What commands say about the files that they write, or would write.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value as Json, json};

use super::format::{printable, quantity, row, shape, table, type_table};
use super::terminal::{self, Form};
use crate::common::error::Result;
use crate::common::text;
use crate::gguf::TensorType;
use crate::inspect::TypeShare;
use crate::quantize::Recipe;
use crate::source::Source;
use crate::write::repack::Tally;
use crate::write::{Plan, Shard};

/// What every message about a repacked file says.
pub(super) const WHO_OPENS: &str = "repacked files open in ggmill, in ik_llama.cpp and in llama.cpp from before December \
    2024, but not in today's llama.cpp or in ArcLight; `ggmill repack INPUT OUTPUT --layout plain` undoes it";

/// Beside a GGUF file. For any other source, in the current folder: its own may be a cache.
pub(super) fn default_name(source: &Source, ending: &str) -> PathBuf {
    if source.path.is_file() {
        return source.path.with_file_name(format!("ggml-model-{ending}.gguf"));
    }
    named_after(source, ending)
}

pub(super) fn named_after(source: &Source, ending: &str) -> PathBuf {
    let name: String = source
        .metadata
        .required("general.name")
        .unwrap_or_else(|_| "model".into());
    format!(
        "{}-{ending}.gguf",
        name.replace(|c: char| !c.is_alphanumeric() && !"._-".contains(c), "-")
    )
    .into()
}

/// Each tensor's type, with the rule that chose it.
fn plan_table(recipe: &Recipe) -> String {
    let lines = recipe.plan.tensors.iter().zip(&recipe.choices).map(|(tensor, choice)| {
        let substituted = choice.instead_of.map_or(String::new(), |wanted| {
            format!("; rows do not divide into {wanted} blocks")
        });
        let importance = if tensor.importance.is_some() {
            "; with imatrix"
        } else {
            ""
        };
        row![
            tensor.name,
            shape(&tensor.shape),
            tensor.origin.ty,
            tensor.ty,
            tensor.byte_len(),
            format!("{}{substituted}{importance}", choice.rule)
        ]
    });
    let header = row!["Tensor", "Shape", "From", "To", "Bytes", "Rule"];
    table("lrllrl", [header].into_iter().chain(lines))
}

/// What is said of one model that is written, in words and as JSON.
pub(super) struct Account {
    lines: Vec<String>,
    pub json: Json,
}

impl Account {
    /// With a line for each file. `verb` says what happens to it, such as "Wrote".
    pub fn of_files(verb: &str, plan: &Plan, output: &Path) -> Result<Self> {
        let describe = |shard: &Shard| {
            let name = shard.path.to_string_lossy();
            let bytes = shard.layout.file_len;
            let line = format!("{verb} {}: {} ({bytes} bytes)", printable(&name), text::size(bytes));
            (line, json!({"path": name, "bytes": bytes}))
        };
        let (lines, files): (_, Vec<_>) = plan.shards(output)?.iter().map(describe).unzip();
        let json = json!({"files": files, "bytes": plan.file_bytes(output)?});
        Ok(Self { lines, json })
    }

    pub fn add(&mut self, line: impl AsRef<str>) {
        self.lines.push(format!("  {}", printable(line.as_ref())));
    }

    pub fn text(&self) -> String {
        self.lines.join("\n")
    }

    pub fn show(&self, form: Form) -> Result<()> {
        form.show(self.text(), &self.json)
    }

    /// For a dry run.
    pub fn with_plan(mut self, recipe: &Recipe) -> Self {
        self.lines.insert(0, plan_table(recipe) + "\n");
        let tensors = recipe.plan.tensors.iter().zip(&recipe.choices).map(|(tensor, choice)| {
            let ty = tensor.ty.to_string();
            json!({"name": tensor.name, "shape": tensor.shape, "type": ty, "bytes": tensor.byte_len(), "rule": choice.rule})
        });
        self.json["tensors"] = tensors.collect();
        self
    }

    pub fn add_layout(
        &mut self,
        layout: TensorType,
        Tally {
            in_layout,
            embeddings,
            ragged,
        }: &Tally,
    ) {
        self.json["layout"] = json!({"type": layout.to_string(), "tensors": in_layout});
        let tensors = text::count(*in_layout, "tensor");
        if !layout.is_interleaved() {
            return self.add(format!("Plain Q4_0: {tensors}"));
        }
        let mut left = Vec::from_iter((*embeddings > 0).then(|| text::count(*embeddings, "embedding")));
        left.extend((*ragged > 0).then(|| format!("{ragged} whose rows do not divide")));
        let left = if left.is_empty() {
            String::new()
        } else {
            format!("; left plain: {}", left.join(", "))
        };
        self.add(format!("{layout}: {tensors}{left}"));
        terminal::note(WHO_OPENS);
    }

    pub fn of_recipe(verb: &str, source: &Source, recipe: &Recipe, output: &Path) -> Result<Self> {
        let mut account = Self::of_files(verb, &recipe.plan, output)?;
        let lines = &mut account.lines;
        let shares = TypeShare::tally(
            recipe
                .plan
                .tensors
                .iter()
                .map(|tensor| (tensor.ty, tensor.origin.weight_count(), tensor.byte_len())),
        );
        let weights = recipe.plan.weight_count();
        let bits = recipe.plan.bits_per_weight();
        account.json["parameters"] = json!(weights);
        account.json["bits_per_weight"] = json!(bits);
        account.json["types"] = json!(shares);
        lines.push(format!(
            "  {} weights at {bits:.2} bits per weight, from {:.2} in {}",
            quantity(weights as u64),
            source.bits_per_weight(),
            text::size(source.file_bytes())
        ));
        lines.push(type_table(&shares));

        let mut substituted = BTreeMap::<_, Vec<_>>::new();
        for (tensor, wanted) in recipe.substitutions() {
            substituted.entry((wanted, tensor.ty)).or_default().push(tensor);
        }
        for ((wanted, used), tensors) in substituted {
            let which = if let [only] = tensors[..] {
                printable(&only.name)
            } else {
                text::count(tensors.len(), "tensor")
            };
            let share: usize = tensors.iter().map(|tensor| tensor.origin.weight_count()).sum();
            let percent = 100.0 * share as f64 / weights.max(1) as f64;
            let block = wanted.block_len();
            lines.push(format!(
            "  Substituted {used} for {wanted} in {which} ({percent:.1}% of weights): {block} does not divide the rows"
        ));
        }
        let left_out = source
            .left_out
            .iter()
            .map(|(part, &bytes)| format!("{part} ({})", text::size(bytes)));
        if !source.left_out.is_empty() {
            lines.push(format!(
                "  Only the text model; left out: {}",
                Vec::from_iter(left_out).join(", ")
            ));
        }
        if !source.has_weights && recipe.plan.tensors.iter().any(|tensor| tensor.ty.is_ternary()) {
            terminal::note("only the headers were fetched, so whether the weights are ternary was not checked");
        }
        if let Some((layout, tally)) = &recipe.repacked {
            account.add_layout(*layout, tally);
        }
        Ok(account)
    }
}
