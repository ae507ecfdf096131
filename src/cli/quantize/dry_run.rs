//! `quantize --dry-run`: how large each file would be, and the memory and time to run it and to make it.

use serde_json::{Value as Json, json};

use super::job::Target;
use crate::cli::format::{row, table};
use crate::cli::terminal::Form;
use crate::cli::written::Account;
use crate::common::error::Result;
use crate::common::text::{self, size};
use crate::engine::{Footprint, Usage};
use crate::quantize::calibrate::{self, Settings};
use crate::quantize::{FileType, Recipe};
use crate::source::Source;
use crate::write::Plan;

/// What `ggmill run` takes with a full context.
struct Memory {
    weights: u64,
    beside: Footprint,
}

impl Memory {
    /// `None` for a family that ggmill does not run.
    fn to_run(plan: &Plan, usage: Usage) -> Option<Self> {
        Some(Self {
            weights: plan.tensor_bytes(),
            beside: usage.footprint(&plan.metadata).ok()?,
        })
    }

    fn total(&self) -> u64 {
        self.weights.saturating_add(self.beside.total())
    }

    fn json(&self) -> Json {
        json!({
            "context": self.beside.context,
            "weights_bytes": self.weights,
            "kv_cache_bytes": self.beside.cache,
            "buffer_bytes": self.beside.buffers,
            "total_bytes": self.total(),
        })
    }
}

fn account(source: &Source, Target { recipe, path }: &Target, usage: Usage) -> Result<Account> {
    let mut account = Account::of_recipe("Would write", source, recipe, path)?.with_plan(recipe);
    let memory = Memory::to_run(&recipe.plan, usage);
    account.json["memory"] = json!(memory.as_ref().map(Memory::json));
    if let Some(memory) = memory {
        let [total, weights, cache, buffers] = [
            memory.total(),
            memory.weights,
            memory.beside.cache,
            memory.beside.buffers,
        ]
        .map(size);
        account.add(format!(
            "Runs in {total} at a context of {}: {weights} of weights, {cache} of cache, {buffers} of buffers",
            memory.beside.context
        ));
    }
    Ok(account)
}

pub(super) fn show(
    source: &Source,
    targets: &[Target],
    usage: Usage,
    calibration: Option<&Settings>,
    form: Form,
) -> Result<()> {
    let accounts = targets.iter().map(|target| account(source, target, usage));
    let accounts = accounts.collect::<Result<Vec<_>>>()?;
    accounts.iter().try_for_each(|account| form.show_text(account.text()))?;
    let mut json = json!({"outputs": Vec::from_iter(accounts.into_iter().map(|account| account.json))});
    if let Some(settings) = calibration {
        let plans = Vec::from_iter(targets.iter().map(|target| &target.recipe.plan));
        let cost = calibrate::cost(source, &plans, settings)?;
        form.show_text(format_args!(
            "Calibrating on {} tokens would take roughly {} and {} of memory here",
            cost.tokens,
            text::duration(cost.time),
            size(cost.memory)
        ))?;
        json["calibration"] =
            json!({"tokens": cost.tokens, "seconds": cost.time.as_secs(), "memory_bytes": cost.memory});
    }
    form.show_json(&json)
}

/// A line for each type, smallest first.
pub(super) fn show_types(mut recipes: Vec<(FileType, Recipe)>, usage: Usage, form: Form) -> Result<()> {
    recipes.sort_by_key(|(_, recipe)| recipe.plan.tensor_bytes());
    let mut rows = vec![row!["Type", "Size", "Bits", "Memory to run", ""]];
    let mut types = Vec::new();
    for (file_type, recipe) in &recipes {
        let plan = &recipe.plan;
        let bytes = plan.file_bytes("model.gguf".as_ref())?;
        let bits = plan.bits_per_weight();
        let memory = Memory::to_run(plan, usage);
        let remarks = [
            (
                recipe.lacking_importance(*file_type).is_some(),
                "needs --imatrix or --calibrate",
            ),
            (
                recipe.substitutions().next().is_some(),
                "larger types stand in where rows do not divide",
            ),
        ];
        let remarks = Vec::from_iter(
            remarks
                .into_iter()
                .filter_map(|(holds, remark)| holds.then_some(remark)),
        );
        let total = memory.as_ref().map(|memory| size(memory.total())).unwrap_or_default();
        rows.push(row![
            file_type,
            size(bytes),
            format!("{bits:.2}"),
            total,
            remarks.join("; ")
        ]);
        let memory = memory.as_ref().map(Memory::json);
        types.push(json!({"type": file_type.to_string(), "bytes": bytes, "bits_per_weight": bits, "memory": memory}));
    }
    let memory = recipes
        .first()
        .and_then(|(_, recipe)| Memory::to_run(&recipe.plan, usage));
    let method = memory.map(|memory| {
        format!(
            "\n\nMemory is for a full context of {} tokens; -c sets another.",
            memory.beside.context
        )
    });
    form.show(
        table("lrrrl", rows) + &method.unwrap_or_default(),
        &json!({"types": types}),
    )
}
