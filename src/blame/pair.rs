//! Pairs each tensor of a model with its original in the base, and builds copies of the model in which some are restored.

use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Refusal, Result};
use crate::common::progress::Progress;
use crate::common::setting::Setting;
use crate::common::text;
use crate::evaluate::check_same_vocabulary;
use crate::gguf::{FileType, Metadata, TensorType};
use crate::quantize::{is_quantizable, needs_importance};
use crate::source::{Source, Tensor};
use crate::write::OutputTensor;

/// The type that a tensor is restored to, unless it already has at least as many bits.
const RESTORED_TYPE: TensorType = TensorType::Q8_0;

/// Refuses a `model` whose tensors cannot be compared with those of `base` one by one. It needs only their headers.
pub(super) fn check_comparable(model: &Source, base: &Source) -> Result<()> {
    if let Some(rescaled) = [model, base].into_iter().find(|source| source.is_rescaled()) {
        let message = diagnostic![
            "calibration rescaled its channels, so its tensors no longer match the original's one by one; a file that \
             is made with ",
            Setting::KeepChannels,
            " can be blamed and mended"
        ];
        return Err(Error::refused(Refusal::Rescaled, &rescaled.path, message));
    }
    let outline = |source: &Source| -> Result<String> {
        source.refuse_global_scales("comparing tensors")?;
        let hyperparameters = source.hyperparameters()?;
        let architecture = source.metadata.architecture().unwrap_or_default();
        let layers = text::count(hyperparameters.layers.len(), "layer");
        Ok(format!(
            "{architecture} with {layers} of width {}",
            hyperparameters.width
        ))
    };
    let (of_model, of_base) = (outline(model)?, outline(base)?);
    if of_model != of_base {
        let problem = format!("it is {of_model}, but the base, {}, is {of_base}", base.path.display());
        return Err(Error::file(&model.path, problem));
    }
    let is_quantized = |source: &Source| source.tensors.iter().any(|tensor| tensor.ty.is_quantized());
    if is_quantized(base) && base.bits_per_weight() < model.bits_per_weight() {
        let problem = format!(
            "it has fewer bits than {}, but the base must be the original",
            model.path.display()
        );
        return Err(Error::file(&base.path, problem));
    }
    check_same_vocabulary(base, model)
}

/// A tensor of the model, with its original.
#[derive(Clone, Copy)]
pub(super) struct TensorPair<'a> {
    /// The model's tensor. If that is missing, the original stands in for it.
    pub current: &'a Tensor,
    pub original: &'a Tensor,
    pub is_missing: bool,
}

impl TensorPair<'_> {
    /// Plans to make the tensor again from its original, in the type `ty`.
    pub fn remade(self, ty: TensorType) -> OutputTensor {
        OutputTensor {
            name: self.current.name.clone(),
            ..OutputTensor::new(self.original, ty)
        }
    }

    /// Whether rounding the tensor to `ty` without an importance matrix would ruin it.
    pub fn needs_importance(self, ty: TensorType) -> bool {
        // The file type matters only for Q2_K_S, whose rule is about a whole file.
        needs_importance(FileType::Q8_0, &self.current.name, ty)
    }

    /// The bytes that the tensor takes in the model.
    pub fn byte_len(self) -> u64 {
        if self.is_missing { 0 } else { self.current.byte_len() }
    }

    /// The type that the tensor has, if it can be made again in that, and otherwise a type that loses almost nothing.
    pub fn own_type(self) -> TensorType {
        let types = [self.current.ty, RESTORED_TYPE, TensorType::F32];
        let is_usable = |ty: &TensorType| {
            ty.plain().encoder().is_some() && ty.fits(self.original.row_len()) && !self.needs_importance(*ty)
        };
        types.into_iter().find(is_usable).expect("F32 fits every row")
    }

    /// Whether restoring the tensor gives it more bits.
    pub fn is_coarse(self) -> bool {
        is_quantizable(self.original)
            && RESTORED_TYPE.fits(self.original.row_len())
            && self.current.byte_len() < self.remade(RESTORED_TYPE).byte_len()
            && self.current.byte_len() < self.original.byte_len()
    }

    /// Plans the tensor as restoring makes it.
    pub fn restored(self) -> OutputTensor {
        self.remade(if self.is_coarse() {
            RESTORED_TYPE
        } else {
            self.own_type()
        })
    }
}

/// A model with its base.
pub(super) struct Pair<'a> {
    pub model: &'a Source,
    pub base: &'a Source,
    /// The model's tensors that the base has too, in the model's order, followed by those that it lacks.
    pub tensors: Vec<TensorPair<'a>>,
}

impl<'a> Pair<'a> {
    /// Pairs the tensors, and tells the user of any that cannot be compared.
    pub fn new(model: &'a Source, base: &'a Source, progress: &dyn Progress) -> Result<Self> {
        let mut tensors = Vec::new();
        let mut unpaired = Vec::new();
        for current in &model.tensors {
            current.check_readable()?;
            // Some files hold a tied embedding twice.
            let tied = if current.name == "output.weight" {
                base.tensor("token_embd.weight")
            } else {
                None
            };
            match base.tensor(&current.name).or(tied) {
                Some(original) => {
                    original.check_readable()?;
                    tensors.push(TensorPair {
                        current,
                        original,
                        is_missing: false,
                    });
                }
                None => unpaired.push(&current.name),
            }
        }
        if unpaired.is_empty() {
            let hyperparameters = base.hyperparameters()?;
            for original in &base.tensors {
                if model.tensor(&original.name).is_none() && !hyperparameters.is_mtp_tensor(&original.name) {
                    original.check_readable()?;
                    tensors.push(TensorPair {
                        current: original,
                        original,
                        is_missing: true,
                    });
                }
            }
        } else {
            // These may hold what the model seems to lack, as a fused QKV does, so nothing is then called missing.
            let list = text::abbreviated_list(&unpaired);
            progress.note(&format!(
                "the base lacks these tensors, so they are not compared: {list}"
            ));
        }
        Ok(Self { model, base, tensors })
    }
}

/// Returns `source` with other `metadata`, and with each of `replacements` in place of the tensor of its name, or added.
pub(super) fn with_replacements(source: &Source, metadata: Metadata, replacements: &[OutputTensor]) -> Result<Source> {
    let mut tensors = source.tensors.clone();
    for replacement in replacements {
        tensors.retain(|tensor| tensor.name != replacement.name);
        tensors.push(replacement.in_memory()?);
    }
    Source::new(&source.path, metadata, tensors, Vec::new())
}
