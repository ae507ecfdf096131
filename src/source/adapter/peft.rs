//! The tensors of a PEFT adapter, module by module.

use std::collections::BTreeMap;

use regex::Regex;

use super::peft_config::PeftConfig;
use super::{CONFIG, Edit};
use crate::arch::{Config, Hyperparameters};
use crate::common::error::{Error, InFile, Result};
use crate::source::checkpoint::{arrange, names, weights};
use crate::source::folder::Folder;
use crate::source::{Change, LowRank, Tensor};

const EXPERTS: &str = ".experts";
const WEIGHT_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

pub(in crate::source) struct Peft {
    pub config: PeftConfig,
    /// By their paths in the model.
    modules: BTreeMap<String, Module>,
}

/// By suffix: `weight`, `bias`, `lora_A`, `lora_B`, `lora_B.bias` and so on.
#[derive(Default)]
struct Module(BTreeMap<String, Tensor>);

/// A tensor's module and suffix. In a model that is saved whole, the adapter's name, such as "default", stands in between.
fn split_name(pattern: &Regex, name: &str) -> (String, String) {
    let name = names::without_wrappers(name);
    let (module, suffix) = match pattern.captures(name) {
        Some(parts) => {
            let is_bias = name.ends_with(".bias");
            let suffix = match (&parts[2], is_bias) {
                ("modules_to_save", _) => if is_bias { "bias" } else { "weight" }.to_owned(),
                (kind, true) => format!("{kind}.bias"),
                (kind, false) => kind.to_owned(),
            };
            (parts.get(1).map_or("", |module| module.as_str()), suffix)
        }
        None => match name.rsplit_once('.') {
            Some((module, suffix @ ("weight" | "bias"))) => (module, suffix.to_owned()),
            _ => (name, "weight".to_owned()),
        },
    };
    // Stacked experts have a wrapper for each of their two parameters, one around the other.
    let inner = module
        .trim_end_matches(".base_layer")
        .trim_end_matches(".token_adapter");
    (if inner.ends_with(EXPERTS) { module } else { inner }.to_owned(), suffix)
}

impl Peft {
    pub(super) fn read(folder: &Folder, unmerged: Vec<Tensor>) -> Result<Self> {
        let Some(config) = folder.json::<Config>(CONFIG)? else {
            let problem = match unmerged.is_empty() {
                true => format!("not an adapter: it has no {CONFIG}"),
                false => format!(
                    "its weights hold an adapter that is not merged, whose scale only its {CONFIG} gives; put that file here"
                ),
            };
            return Err(Error::file(&folder.given, problem));
        };
        let config = PeftConfig::read(&config).in_file(&folder.path(CONFIG))?;
        let tensors = match WEIGHT_FILES.into_iter().find(|name| folder.has(name)) {
            Some(name) => weights::read_file(folder, name)?,
            None if !unmerged.is_empty() => unmerged,
            None => {
                let problem = format!("it has {CONFIG}, but no {}", WEIGHT_FILES[0]);
                return Err(Error::file(&folder.given, problem));
            }
        };
        let pattern =
            Regex::new(r"^(.*?)\.(lora_\w+|modules_to_save|trainable_tokens_\w+)(\.|$)").expect("the pattern is valid");
        let mut modules = BTreeMap::<_, Module>::new();
        for tensor in tensors {
            let (module, suffix) = split_name(&pattern, &tensor.name);
            if let Some(twin) = modules.entry(module).or_default().0.insert(suffix, tensor) {
                return Err(twin.fault("its module has several adapters; save the one that is wanted by itself"));
            }
        }
        Ok(Self { config, modules })
    }

    /// Returns the edits, and the names of the tensors that PEFT would not load.
    pub(super) fn edits(&self, hyperparameters: &Hyperparameters) -> Result<(Vec<Edit>, Vec<String>)> {
        let mut edits = Vec::new();
        let mut ignored = Vec::new();
        for (path, module) in &self.modules {
            let mut reader = ModuleReader {
                path: path.trim_end_matches(".base_layer"),
                unread: module.0.clone(),
                config: &self.config,
                hyperparameters,
                edits: &mut edits,
            };
            ignored.extend(reader.take_ignored()?);
            reader.read()?;
        }
        Ok((edits, ignored))
    }
}

struct ModuleReader<'a> {
    path: &'a str,
    unread: BTreeMap<String, Tensor>,
    config: &'a PeftConfig,
    hyperparameters: &'a Hyperparameters,
    edits: &'a mut Vec<Edit>,
}

impl ModuleReader<'_> {
    /// PEFT builds its layers from the config, and then loads only the tensors whose names those layers have.
    /// Removes the others, and returns their names.
    fn take_ignored(&mut self) -> Result<Vec<String>> {
        let Some(any) = self.unread.values().next() else {
            return Ok(Vec::new());
        };
        let config = self.config;
        let is_target = match (self.unread.get("lora_A"), self.unread.get("lora_B")) {
            (Some(right), Some(left)) if self.path.ends_with(EXPERTS) => {
                config.targets.has_stacked_experts(&self.stacked_parameter(left, right))
            }
            _ => config
                .targets
                .has_module(self.path)
                .map_err(|problem| any.fault(problem))?,
        };
        let is_wrapped = is_target && self.unread.keys().any(|suffix| suffix.starts_with("lora_"));
        let is_ignored = |suffix: &String, tensor: &mut Tensor| match suffix.as_str() {
            "lora_B.bias" => !is_target || !config.has_lora_bias,
            "lora_magnitude_vector" => !is_target || !config.is_dora,
            lora if lora.starts_with("lora_") => !is_target,
            tokens if tokens.starts_with("trainable_tokens_") => config.trainable_tokens.is_null(),
            _ if tensor.name.contains(".token_adapter.") => config.trainable_tokens.is_null(),
            // A module's own weights move to `base_layer` if, and only if, PEFT wraps it.
            _ if tensor.name.contains(".base_layer.") => !is_target,
            _ => is_wrapped,
        };
        let ignored = self.unread.extract_if(.., is_ignored);
        Ok(ignored.map(|(_, tensor)| tensor.name).collect())
    }

    /// Which of the stacked experts' two parameters these factors are for. Only their shapes tell.
    fn stacked_parameter(&self, left: &Tensor, right: &Tensor) -> String {
        let experts = self.hyperparameters.layers.iter().find_map(|layer| layer.experts);
        let shape = [right.row_len(), left.row_count()];
        let is_down = experts.is_some_and(|experts| shape == [experts.width, self.hyperparameters.width]);
        format!("{}.{}", self.path, if is_down { "down_proj" } else { "gate_up_proj" })
    }

    /// The order is PEFT's: what replaces the base comes before what is added to it.
    fn read(&mut self) -> Result<()> {
        if let Some(tensor) = self
            .unread
            .values()
            .find(|tensor| !tensor.ty.is_float() || tensor.weight_count() == 0)
        {
            return Err(tensor.fault("it is empty, or of a type other than F64, F32, F16 and BF16"));
        }
        let keeps_tie = self.config.keeps_tie;
        for suffix in ["weight", "bias"] {
            if let Some(tensor) = self.unread.remove(suffix) {
                self.push(
                    tensor,
                    suffix,
                    keeps_tie || !self.config.trains_copy_of(self.path),
                    |_, tensor| Change::Replace(tensor),
                )?;
            }
        }
        if let Some(rows) = self.unread.remove("trainable_tokens_delta") {
            let numbers = self.config.trainable_tokens(self.path);
            let numbers =
                numbers.ok_or_else(|| rows.fault("trainable_token_indices does not say which tokens these are"))?;
            self.unread.remove("trainable_tokens_original");
            self.push(rows, "weight", true, |_, rows| {
                Change::ReplaceRows(numbers.clone(), rows)
            })?;
        }
        if let Some((right, left)) = self.pair("lora_A", "lora_B") {
            if self.path.ends_with(EXPERTS) {
                self.experts(left, &right)
            } else {
                self.linear(left, right)
            }?;
        }
        if let Some((a, b)) = self.pair("lora_embedding_A", "lora_embedding_B") {
            let scale = self
                .config
                .scale(self.path, b.row_len())
                .map_err(|problem| b.fault(problem))?;
            let lengths = self.magnitudes(&b)?.map(|lengths| all_values(&lengths));
            self.push(a.transposed(), "weight", keeps_tie, |_, left| {
                let update = LowRank::new(left, b.transposed(), scale);
                match lengths.clone() {
                    Some(lengths) => Change::AddAndScaleColumns(update, lengths),
                    None => Change::Add(update),
                }
            })?;
        }
        match self.unread.values().next() {
            Some(tensor) => {
                Err(tensor.fault("its partner is missing, or it belongs to a kind of adapter that ggmill cannot merge"))
            }
            None => Ok(()),
        }
    }

    fn pair(&mut self, a: &str, b: &str) -> Option<(Tensor, Tensor)> {
        (self.unread.contains_key(a) && self.unread.contains_key(b))
            .then(|| self.unread.remove(a).zip(self.unread.remove(b)))?
    }

    /// DoRA's lengths. `factor` is the tensor to blame if they are missing.
    fn magnitudes(&mut self, factor: &Tensor) -> Result<Option<Tensor>> {
        let lengths = self.config.is_dora.then(|| self.unread.remove("lora_magnitude_vector"));
        lengths
            .map(|lengths| lengths.ok_or_else(|| factor.fault("use_dora is true, but it has no lora_magnitude_vector")))
            .transpose()
    }

    fn linear(&mut self, left: Tensor, right: Tensor) -> Result<()> {
        let scale = self
            .config
            .scale(self.path, left.row_len())
            .map_err(|problem| left.fault(problem))?;
        if left.shape.len() != 2 {
            return Err(left.fault("it is not a matrix"));
        }
        let lengths = self
            .magnitudes(&left)?
            .map(|lengths| self.convert(lengths, "weight"))
            .transpose()?;
        self.push(left, "weight", self.config.keeps_tie, |part, left| {
            let update = LowRank::new(left, right.clone(), scale);
            match &lengths {
                Some((lengths, _)) => Change::AddAndSetLengths(update, all_values(&lengths[part])),
                None => Change::Add(update),
            }
        })?;
        // A bias is a matrix of one row.
        let Some(bias) = self.unread.remove("lora_B.bias") else {
            return Ok(());
        };
        let one = Tensor::from_values("one", &[1, 1], &[1.0], bias.file.clone());
        self.push(bias, "bias", false, |_, right| {
            Change::Add(LowRank::new(one.clone(), right, scale))
        })
    }

    /// PEFT's `target_parameters`, on all of a layer's experts at once.
    fn experts(&mut self, left: Tensor, right: &Tensor) -> Result<()> {
        if self.hyperparameters.family.transposes_experts {
            return Err(
                left.fault("ggmill cannot merge an adapter into this family's experts; merge it with PEFT first")
            );
        }
        let experts = self.hyperparameters.layers.iter().find_map(|layer| layer.experts);
        let experts = experts.filter(|experts| left.shape.len() == 2 && left.row_len().is_multiple_of(experts.count));
        let experts = experts.filter(|_| right.row_count() == left.row_len());
        let experts = experts.ok_or_else(|| left.fault("it does not fit the model's experts"))?;
        let name = self.stacked_parameter(&left, right);
        let scale = self
            .config
            .scale_of_experts(&name, left.row_len() / experts.count)
            .map_err(|problem| left.fault(problem))?;
        for part in names::convert(self.hyperparameters, Tensor { name, ..left })?.0 {
            self.edits.extend((0..experts.count).map(|expert| Edit {
                name: part.name.clone(),
                expert: Some(expert),
                change: Change::Add(LowRank::of_expert(part.clone(), right, scale, [expert, experts.count])),
                keeps_tie: false,
            }));
        }
        Ok(())
    }

    /// Names, splits and reorders `tensor` as the module's own `weight` or `bias`.
    fn convert(&self, tensor: Tensor, suffix: &str) -> Result<(Vec<Tensor>, Option<usize>)> {
        names::convert(
            self.hyperparameters,
            Tensor {
                name: format!("{}.{suffix}", self.path),
                ..tensor
            },
        )
    }

    /// Adds an edit for each GGUF tensor that the module becomes. `change` gets its number, and its part of `tensor`.
    fn push(
        &mut self,
        tensor: Tensor,
        suffix: &str,
        keeps_tie: bool,
        change: impl Fn(usize, Tensor) -> Change,
    ) -> Result<()> {
        let (parts, expert) = self.convert(tensor, suffix)?;
        for (index, part) in parts.into_iter().enumerate() {
            let name = part.name.clone();
            let mut change = change(index, part);
            if let Some(tensor) = change.columns_mut() {
                arrange::reorder_columns(self.hyperparameters, &name, tensor);
            }
            self.edits.push(Edit {
                name,
                expert,
                change,
                keeps_tie,
            });
        }
        Ok(())
    }
}

fn all_values(tensor: &Tensor) -> Vec<f32> {
    tensor.values(0..tensor.row_count())
}
