//! `quantize --dry-run`: how large each file would be, and the memory and time to run it and to make it.

use serde_json::{Value as Json, json};

use super::job::Target;
use crate::arch::Hyperparameters;
use crate::cli::format::{row, table};
use crate::cli::terminal::Form;
use crate::cli::written::Account;
use crate::common::error::Result;
use crate::common::text::{self, size};
use crate::engine::Session;
use crate::quantize::calibrate::{self, Settings};
use crate::quantize::{FileType, Recipe};
use crate::source::Source;
use crate::write::Plan;

/// What `ggmill run` takes with a full context.
struct Memory {
    context: usize,
    weights: u64,
    cache: u64,
    buffers: u64,
}

impl Memory {
    /// `None` for a family that ggmill does not run.
    fn to_run(plan: &Plan, context: Option<usize>) -> Option<Self> {
        let hyperparameters = Hyperparameters::read(&plan.metadata).ok()?;
        let context = hyperparameters.context_for(context);
        let cache = Session::bytes(&hyperparameters, context);
        Some(Self {
            context,
            weights: plan.tensor_bytes(),
            cache,
            buffers: Session::bytes_to_run(&hyperparameters, context) - cache,
        })
    }

    fn total(&self) -> u64 {
        (self.weights + self.buffers).saturating_add(self.cache)
    }

    fn json(&self) -> Json {
        json!({
            "context": self.context,
            "weights_bytes": self.weights,
            "kv_cache_bytes": self.cache,
            "buffer_bytes": self.buffers,
            "total_bytes": self.total(),
        })
    }
}

fn account(source: &Source, Target { recipe, path }: &Target, context: Option<usize>) -> Result<Account> {
    let mut account = Account::of_recipe("Would write", source, recipe, path)?.with_plan(recipe);
    let memory = Memory::to_run(&recipe.plan, context);
    account.json["memory"] = json!(memory.as_ref().map(Memory::json));
    if let Some(memory) = memory {
        let [total, weights, cache, buffers] = [memory.total(), memory.weights, memory.cache, memory.buffers].map(size);
        account.add(format!(
            "Runs in {total} at a context of {}: {weights} of weights, {cache} of cache, {buffers} of buffers",
            memory.context
        ));
    }
    Ok(account)
}

pub(super) fn show(
    source: &Source,
    targets: &[Target],
    context: Option<usize>,
    calibration: Option<&Settings>,
    form: Form,
) -> Result<()> {
    let accounts = targets.iter().map(|target| account(source, target, context));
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
pub(super) fn show_types(mut recipes: Vec<(FileType, Recipe)>, context: Option<usize>, form: Form) -> Result<()> {
    recipes.sort_by_key(|(_, recipe)| recipe.plan.tensor_bytes());
    let mut rows = vec![row!["Type", "Size", "Bits", "Memory to run", ""]];
    let mut types = Vec::new();
    for (file_type, recipe) in &recipes {
        let plan = &recipe.plan;
        let bytes = plan.file_bytes("model.gguf".as_ref())?;
        let bits = plan.bits_per_weight();
        let memory = Memory::to_run(plan, context);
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
        .and_then(|(_, recipe)| Memory::to_run(&recipe.plan, context));
    let method = memory.map(|memory| {
        format!(
            "\n\nMemory is for a full context of {} tokens; -c sets another.",
            memory.context
        )
    });
    form.show(
        table("lrrrl", rows) + &method.unwrap_or_default(),
        &json!({"types": types}),
    )
}
