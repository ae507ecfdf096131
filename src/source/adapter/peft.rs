//! Turns the tensors of an adapter from Hugging Face's PEFT library into [`Edit`]s.
//!
//! The tensors are grouped by the PyTorch module that they belong to, such as `model.layers.0.self_attn.q_proj`. Those
//! that PEFT itself would not load are dropped. The others go through the same renaming, splitting and permuting as the
//! module's own weight does in a checkpoint, so that they line up with the GGUF tensor. The result is meant to equal
//! that of PEFT's `merge_and_unload`.

use std::collections::BTreeMap;

use regex::Regex;

use super::peft_config::PeftConfig;
use super::{ADAPTER_CONFIG, Edit};
use crate::arch::{Config, Hyperparameters};
use crate::common::error::{Error, InFile, Result};
use crate::gguf::Metadata;
use crate::source::checkpoint::tensor_names::{self, ConvertedTensor};
use crate::source::checkpoint::{layout, projector, weight_files};
use crate::source::folder::Folder;
use crate::source::{Change, LowRank, Tensor, parts};

/// How the path ends of a module that holds all experts of a layer as stacked parameters.
const STACKED_EXPERTS_SUFFIX: &str = ".experts";
/// The files that may hold the adapter's tensors, in order of preference.
const WEIGHT_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// The tensors of one module, by parameter name: `weight`, `bias`, `lora_A`, `lora_B`, `lora_B.bias` and so on.
type ModuleTensors = BTreeMap<String, Tensor>;

/// A PEFT adapter's config and tensors.
pub(super) struct PeftAdapter {
    pub config: PeftConfig,
    /// The tensors of each module, by the module's path in the model.
    modules: BTreeMap<String, ModuleTensors>,
}

/// What a PEFT adapter changes in a model.
pub(super) struct PeftEdits {
    pub edits: Vec<Edit>,
    /// The names of the tensors that are in the adapter's file, but that PEFT would not load.
    pub ignored_tensors: Vec<String>,
}

impl PeftAdapter {
    /// Reads the adapter in `folder`. If that has no weight file for it, its tensors are `embedded_tensors`, which were
    /// found in a checkpoint's own weight files.
    pub fn read(folder: &Folder, embedded_tensors: Vec<Tensor>) -> Result<Self> {
        let Some(config) = folder.read_json::<Config>(ADAPTER_CONFIG)? else {
            let problem = if embedded_tensors.is_empty() {
                format!("not an adapter: it has no {ADAPTER_CONFIG}")
            } else {
                format!(
                    "its weights hold an adapter that is not merged, whose scale only its {ADAPTER_CONFIG} gives; \
                     put that file here"
                )
            };
            return Err(Error::file(&folder.given_path, problem));
        };
        let config = PeftConfig::read(&config).in_file(&folder.path(ADAPTER_CONFIG))?;
        let tensors = match WEIGHT_FILES.into_iter().find(|name| folder.has(name)) {
            Some(name) => weight_files::read_file(folder, name)?,
            None if !embedded_tensors.is_empty() => embedded_tensors,
            None => {
                let problem = format!("it has {ADAPTER_CONFIG}, but no {}", WEIGHT_FILES[0]);
                return Err(Error::file(&folder.given_path, problem));
            }
        };
        Ok(Self {
            config,
            modules: group_by_module(tensors)?,
        })
    }

    /// Converts the adapter's tensors to edits of a model with these hyperparameters. Given the metadata of that model's
    /// `projector`, it returns the edits of the projector instead.
    pub fn edits(&self, hyperparameters: &Hyperparameters, projector: Option<&Metadata>) -> Result<PeftEdits> {
        let mut edits = Vec::new();
        let mut ignored_tensors = Vec::new();
        for (path, tensors) in &self.modules {
            let component = tensor_names::non_text_component(&format!("{path}."));
            if projector.is_some() && !matches!(component, Some(parts::VISION | parts::AUDIO)) {
                continue;
            }
            let mut converter = ModuleConverter {
                path: path.trim_end_matches(".base_layer"),
                remaining: tensors.clone(),
                config: &self.config,
                hyperparameters,
                projector,
                edits: &mut edits,
            };
            ignored_tensors.extend(converter.remove_ignored_tensors()?);
            converter.convert()?;
        }
        Ok(PeftEdits { edits, ignored_tensors })
    }
}

fn group_by_module(tensors: Vec<Tensor>) -> Result<BTreeMap<String, ModuleTensors>> {
    let peft_parameter = Regex::new(r"^(?<module>.*?)\.(?<kind>lora_\w+|modules_to_save|trainable_tokens_\w+)(\.|$)")
        .expect("the pattern is valid");
    let mut modules = BTreeMap::<String, ModuleTensors>::new();
    for tensor in tensors {
        let (module, parameter) = split_name(&peft_parameter, &tensor.name);
        if let Some(duplicate) = modules.entry(module).or_default().insert(parameter, tensor) {
            return Err(duplicate.error("its module has several adapters; save the one that is wanted by itself"));
        }
    }
    Ok(modules)
}

/// Splits a tensor's name into the path of its module and its key in [`ModuleTensors`]. `peft_parameter` matches the
/// names of the parameters that PEFT adds.
///
/// In a model that was saved whole, such a name also has the adapter's own, as in `q_proj.lora_A.default.weight`. That
/// part is dropped.
fn split_name(peft_parameter: &Regex, name: &str) -> (String, String) {
    let name = tensor_names::strip_wrapper_prefixes(name);
    let (module, parameter) = if let Some(captures) = peft_parameter.captures(name) {
        let module = captures.name("module").map_or("", |module| module.as_str());
        let is_bias = name.ends_with(".bias");
        let parameter = match &captures["kind"] {
            "modules_to_save" if is_bias => "bias".to_owned(),
            "modules_to_save" => "weight".to_owned(),
            kind if is_bias => format!("{kind}.bias"),
            kind => kind.to_owned(),
        };
        (module, parameter)
    } else if let Some((module, parameter @ ("weight" | "bias"))) = name.rsplit_once('.') {
        (module, parameter.to_owned())
    } else {
        (name, "weight".to_owned())
    };

    let unwrapped_module = module
        .trim_end_matches(".base_layer")
        .trim_end_matches(".token_adapter");
    if unwrapped_module.ends_with(STACKED_EXPERTS_SUFFIX) {
        // PEFT wraps stacked experts once for each of their two parameters, one wrapper around the other. Only the
        // `.base_layer` in the path keeps the two apart.
        (module.to_owned(), parameter)
    } else {
        (unwrapped_module.to_owned(), parameter)
    }
}

/// Converts the tensors of one module to edits.
struct ModuleConverter<'a> {
    /// The module's path in the model.
    path: &'a str,
    /// The tensors that no step has taken yet. It is an error if any are left at the end.
    remaining: ModuleTensors,
    config: &'a PeftConfig,
    hyperparameters: &'a Hyperparameters,
    /// The metadata of the projector, if it is the projector that is edited.
    projector: Option<&'a Metadata>,
    /// The list that the module's edits are appended to.
    edits: &'a mut Vec<Edit>,
}

impl ModuleConverter<'_> {
    /// Removes the tensors that PEFT would not load, and returns their names. PEFT builds its layers from the config,
    /// and then loads only the tensors whose names those layers have.
    fn remove_ignored_tensors(&mut self) -> Result<Vec<String>> {
        let Some(first_tensor) = self.remaining.values().next() else {
            return Ok(Vec::new());
        };
        let config = self.config;
        let is_target = match (self.remaining.get("lora_A"), self.remaining.get("lora_B")) {
            (Some(lora_a), Some(lora_b)) if self.is_stacked_experts() => {
                let parameter = self.stacked_parameter_path(lora_a, lora_b);
                config.targets.includes_stacked_experts(&parameter)
            }
            _ => config
                .targets
                .includes_module(self.path)
                .map_err(|problem| first_tensor.error(problem))?,
        };
        let is_wrapped = is_target && self.remaining.keys().any(|parameter| parameter.starts_with("lora_"));
        let is_loaded = |parameter: &str, tensor: &Tensor| {
            if parameter == "lora_B.bias" {
                is_target && config.lora_bias
            } else if parameter == "lora_magnitude_vector" {
                is_target && config.use_dora
            } else if parameter.starts_with("lora_") {
                is_target
            } else if parameter.starts_with("trainable_tokens_") || tensor.name.contains(".token_adapter.") {
                config.has_trainable_tokens()
            } else if tensor.name.contains(".base_layer.") {
                // A module's own weights move to `base_layer` if, and only if, PEFT wraps it.
                is_target
            } else {
                !is_wrapped
            }
        };
        let ignored = self
            .remaining
            .extract_if(.., |parameter, tensor| !is_loaded(parameter, tensor));
        Ok(ignored.map(|(_, tensor)| tensor.name).collect())
    }

    /// Converts all remaining tensors. The order is PEFT's, so what replaces the base comes before what is added to it.
    fn convert(&mut self) -> Result<()> {
        for tensor in self.remaining.values() {
            if !tensor.ty.is_float() || tensor.weight_count() == 0 {
                return Err(tensor.error("it is empty, or of a type other than F64, F32, F16 and BF16"));
            }
        }
        self.convert_saved_weights()?;
        self.convert_trainable_tokens()?;
        if let Some((lora_a, lora_b)) = self.take_pair("lora_A", "lora_B") {
            if self.is_stacked_experts() {
                self.convert_stacked_experts_lora(&lora_a, lora_b)?;
            } else {
                self.convert_linear_lora(&lora_a, lora_b)?;
            }
        }
        if let Some((lora_a, lora_b)) = self.take_pair("lora_embedding_A", "lora_embedding_B") {
            self.convert_embedding_lora(&lora_a, &lora_b)?;
        }
        if let Some(tensor) = self.remaining.values().next() {
            return Err(
                tensor.error("its partner is missing, or it belongs to a kind of adapter that ggmill cannot merge")
            );
        }
        Ok(())
    }

    /// Converts a full `weight` or `bias`, which replaces the base model's.
    fn convert_saved_weights(&mut self) -> Result<()> {
        let keeps_tie = self.config.ensure_weight_tying || !self.config.is_in_modules_to_save(self.path);
        for parameter in ["weight", "bias"] {
            if let Some(tensor) = self.remaining.remove(parameter) {
                self.push_edits(tensor, parameter, keeps_tie, |_, piece| Change::Replace(piece))?;
            }
        }
        Ok(())
    }

    /// Converts the embedding rows that `trainable_token_indices` trains. Despite its name, `trainable_tokens_delta`
    /// holds the new rows themselves.
    fn convert_trainable_tokens(&mut self) -> Result<()> {
        let Some(new_rows) = self.remaining.remove("trainable_tokens_delta") else {
            return Ok(());
        };
        let Some(token_ids) = self.config.trainable_token_ids(self.path) else {
            return Err(new_rows.error("trainable_token_indices does not say which tokens these are"));
        };
        self.remaining.remove("trainable_tokens_original");
        let keeps_tie = true;
        self.push_edits(new_rows, "weight", keeps_tie, |_, piece| {
            Change::ReplaceRows(token_ids.clone(), piece)
        })
    }

    /// Converts LoRA or DoRA on a linear layer. `lora_a` has the shape `rank × inputs`, and `lora_b` has
    /// `outputs × rank`. So it is `lora_b` whose rows are split and permuted as the layer's weight is.
    fn convert_linear_lora(&mut self, lora_a: &Tensor, lora_b: Tensor) -> Result<()> {
        let scale = self.lora_scale(&lora_b)?;
        if lora_b.shape.len() != 2 {
            return Err(lora_b.error("it is not a matrix"));
        }
        // DoRA has a magnitude for each row, so the magnitudes are split and permuted in the same way.
        let magnitudes = match self.take_dora_magnitudes(&lora_b)? {
            Some(magnitudes) => Some(self.convert_as(magnitudes, "weight")?.pieces),
            None => None,
        };
        self.push_edits(lora_b, "weight", self.config.ensure_weight_tying, |index, piece| {
            let update = LowRank::new(piece, lora_a.clone(), scale);
            match &magnitudes {
                Some(magnitudes) => Change::DoraRows(update, all_values(&magnitudes[index])),
                None => Change::Add(update),
            }
        })?;

        let Some(bias) = self.remaining.remove("lora_B.bias") else {
            return Ok(());
        };
        // A bias is a matrix with one row, so adding to it is an update of rank 1 whose left factor is the number 1.
        let one = Tensor::from_values("one", &[1, 1], &[1.0], bias.file.clone());
        let keeps_tie = false;
        self.push_edits(bias, "bias", keeps_tie, |_, piece| {
            Change::Add(LowRank::new(one.clone(), piece, scale))
        })
    }

    /// Converts LoRA or DoRA on an embedding. `lora_a` has the shape `rank × vocabulary`, and `lora_b` has
    /// `hidden_size × rank`, so the update is the transpose of `lora_b · lora_a`.
    fn convert_embedding_lora(&mut self, lora_a: &Tensor, lora_b: &Tensor) -> Result<()> {
        let scale = self.lora_scale(lora_b)?;
        let magnitudes = self.take_dora_magnitudes(lora_b)?.as_ref().map(all_values);
        let keeps_tie = self.config.ensure_weight_tying;
        self.push_edits(lora_a.transposed(), "weight", keeps_tie, |_, piece| {
            let update = LowRank::new(piece, lora_b.transposed(), scale);
            match &magnitudes {
                Some(magnitudes) => Change::DoraColumns(update, magnitudes.clone()),
                None => Change::Add(update),
            }
        })
    }

    /// Converts LoRA on all experts of a layer at once, which PEFT's `target_parameters` asks for. `lora_a` has the
    /// shape `(experts · rank) × inputs`, and `lora_b` has `outputs × (rank · experts)`.
    fn convert_stacked_experts_lora(&mut self, lora_a: &Tensor, lora_b: Tensor) -> Result<()> {
        if self.hyperparameters.family.transposes_experts {
            return Err(
                lora_b.error("ggmill cannot merge an adapter into this family's experts; merge it with PEFT first")
            );
        }
        let total_rank = lora_b.row_len();
        let factors_fit_each_other = lora_b.shape.len() == 2 && lora_a.row_count() == total_rank;
        let expert_count = match self.hyperparameters.layers.iter().find_map(|layer| layer.experts) {
            Some(experts) if factors_fit_each_other && total_rank.is_multiple_of(experts.count) => experts.count,
            _ => return Err(lora_b.error("it does not fit the model's experts")),
        };
        let name = self.stacked_parameter_path(lora_a, &lora_b);
        let scale = self
            .config
            .stacked_experts_scale(&name, total_rank / expert_count)
            .map_err(|problem| lora_b.error(problem))?;
        let converted = tensor_names::convert_one(self.hyperparameters, Tensor { name, ..lora_b })?;
        for piece in converted.pieces {
            for expert in 0..expert_count {
                let update = LowRank::for_expert(piece.clone(), lora_a, scale, expert, expert_count);
                self.edits.push(Edit {
                    tensor_name: piece.name.clone(),
                    expert: Some(expert),
                    change: Change::Add(update),
                    keeps_tie: false,
                });
            }
        }
        Ok(())
    }

    fn is_stacked_experts(&self) -> bool {
        self.path.ends_with(STACKED_EXPERTS_SUFFIX)
    }

    /// Returns the path of the stacked parameter that these factors are for, which is `down_proj` or `gate_up_proj`.
    /// Their names do not say, so it is inferred from their shapes.
    fn stacked_parameter_path(&self, lora_a: &Tensor, lora_b: &Tensor) -> String {
        let (inputs, outputs) = (lora_a.row_len(), lora_b.row_count());
        let experts = self.hyperparameters.layers.iter().find_map(|layer| layer.experts);
        let is_down = experts.is_some_and(|experts| inputs == experts.width && outputs == self.hyperparameters.width);
        let parameter = if is_down { "down_proj" } else { "gate_up_proj" };
        format!("{}.{parameter}", self.path)
    }

    /// Returns LoRA's scaling factor for this module, whose rank is the row length of `lora_b`.
    fn lora_scale(&self, lora_b: &Tensor) -> Result<f32> {
        self.config
            .scale(self.path, lora_b.row_len())
            .map_err(|problem| lora_b.error(problem))
    }

    /// Takes the two tensors with these parameter names, but only if both are there.
    fn take_pair(&mut self, first: &str, second: &str) -> Option<(Tensor, Tensor)> {
        if !self.remaining.contains_key(first) || !self.remaining.contains_key(second) {
            return None;
        }
        Some((self.remaining.remove(first)?, self.remaining.remove(second)?))
    }

    /// Takes the magnitude vector if the adapter uses DoRA. If it is missing, the error names `lora_b`.
    fn take_dora_magnitudes(&mut self, lora_b: &Tensor) -> Result<Option<Tensor>> {
        if !self.config.use_dora {
            return Ok(None);
        }
        match self.remaining.remove("lora_magnitude_vector") {
            Some(magnitudes) => Ok(Some(magnitudes)),
            None => Err(lora_b.error("use_dora is true, but it has no lora_magnitude_vector")),
        }
    }

    /// Renames, splits and permutes `tensor` as if it were the module's own `parameter`, which is `weight` or `bias`.
    fn convert_as(&self, tensor: Tensor, parameter: &str) -> Result<ConvertedTensor> {
        let name = format!("{}.{parameter}", self.path);
        let tensor = Tensor { name, ..tensor };
        match self.projector {
            Some(metadata) => Ok(ConvertedTensor {
                pieces: projector::convert_tensor(metadata, tensor)?,
                expert: None,
            }),
            None => tensor_names::convert_one(self.hyperparameters, tensor),
        }
    }

    /// Converts `tensor` as the module's `parameter`, and adds an edit for each GGUF tensor that it becomes. A fused
    /// module such as `qkv_proj` may become several.
    ///
    /// `make_change` is called with the index of each piece, and with the piece itself.
    fn push_edits(
        &mut self,
        tensor: Tensor,
        parameter: &str,
        keeps_tie: bool,
        make_change: impl Fn(usize, Tensor) -> Change,
    ) -> Result<()> {
        let ConvertedTensor { pieces, expert } = self.convert_as(tensor, parameter)?;
        for (index, piece) in pieces.into_iter().enumerate() {
            let tensor_name = piece.name.clone();
            let mut change = make_change(index, piece);
            if let Some(tensor) = change.column_tensor_mut() {
                layout::permute_columns(self.hyperparameters, &tensor_name, tensor);
            }
            self.edits.push(Edit {
                tensor_name,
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
