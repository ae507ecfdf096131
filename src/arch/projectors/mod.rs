//! Describes the projectors of multimodal models, with a file for each kind.
//!
//! A *projector* is llama.cpp's word for a model's vision tower, any audio tower, and the layers that turn their outputs
//! into the text model's embeddings. It lives in a GGUF of its own, `mmproj-NAME-TYPE.gguf`, whose architecture is
//! `clip`. ggmill converts and checks such files, but does not run them.
//!
//! Like a family, a projector is data. `source/checkpoint/projector.rs` converts by it, and `faults.rs` checks by it.

mod faults;
mod gemma4;
mod pixtral;
mod qwen3vl;
mod siglip;

use super::{Config, KeyWriter};
use crate::gguf::{Metadata, TensorType, Value, ValueType};

pub(crate) use faults::{ProjectorFile, projector_type};

const ALL: &[Projector] = &[
    siglip::IDEFICS3,
    siglip::GEMMA3,
    gemma4::GEMMA4,
    qwen3vl::QWEN3VL,
    pixtral::PIXTRAL,
];

/// What most towers call their number of layers and their number of heads.
const USUAL_COUNT_SETTINGS: [&str; 2] = ["num_hidden_layers", "num_attention_heads"];

/// What happens to a tensor on its way into GGUF, beside its new name. Shapes here are in PyTorch's order.
#[derive(Clone, Copy)]
pub(crate) enum TensorChange {
    /// The norm multiplies by `1 + weight`, and GGUF stores that sum.
    AddOne,
    /// GGUF stores `ln(1 + eˣ)` of each value.
    Softplus,
    /// The rows are permuted for RoPE, as those of Llama's Q and K are.
    PermuteForRope,
    /// A convolution `[outputs, 3, 2, p, p]` over two video frames becomes one convolution for each. The second has `.1`
    /// after its name.
    SplitFrames,
    /// A linear layer over the pixels of a patch, `[outputs, p · p · 3]`, becomes a convolution `[outputs, 3, p, p]`.
    LinearToConvolution,
    /// A depthwise convolution `[channels, 1, taps]` loses its middle axis.
    DropMiddleAxis,
}

/// The files of a checkpoint that describe its projector.
pub(crate) struct ProjectorSettings {
    /// The whole of config.json.
    pub root: Config,
    /// Its `vision_config`, with the defaults of transformers filled in.
    pub vision: Config,
    /// The settings of the image processor.
    pub processor: Config,
    /// The width of the text model.
    pub text_width: u32,
}

/// The description of one kind of projector.
pub(crate) struct Projector {
    /// The value of `clip.projector_type`, or of `clip.vision.projector_type`.
    pub name: &'static str,
    /// The values that `model_type` may have at the top level of config.json.
    model_types: &'static [&'static str],
    /// The families of the text models that it goes with.
    pub text_families: &'static [&'static str],
    /// The parts of a checkpoint that it holds.
    pub components: &'static [&'static str],
    /// A JSON object of the values that transformers gives to the settings that `vision_config` leaves out.
    defaults: &'static str,
    /// The names of the settings for the number of layers and for the number of heads.
    count_settings: [&'static str; 2],
    /// The mean and the standard deviation of each colour in the released models' image processors.
    pixel_statistics: [[f32; 3]; 2],

    /// Replacements that are made in a checkpoint's tensor name, in this order, before it is looked up.
    pub replacements: &'static [(&'static str, &'static str)],
    /// Maps checkpoint names to GGUF names. A suffix such as `.weight` carries over, and `#` stands for a layer's number.
    /// A tensor whose GGUF name is empty is dropped.
    pub names: &'static [(&'static str, &'static str)],
    /// The change to each tensor whose GGUF name ends in the given text.
    pub changes: &'static [(&'static str, TensorChange)],
    /// A token whose row of the text model's embedding the projector needs, and the name that the row gets.
    pub copied_token: Option<(&'static str, &'static str)>,
    /// The only type that llama.cpp takes for each tensor whose name contains the given text.
    fixed_types: &'static [(&'static str, TensorType)],

    /// The tensors outside the layers that llama.cpp needs.
    required: &'static [&'static str],
    /// The tensors that it needs in each layer of the vision tower.
    required_in_layers: &'static [&'static str],
    /// The matrix that makes the text model's embeddings, and which of its dimensions is their width.
    output: (&'static str, usize),
    /// Writes the keys that not every projector has, or refuses a setting that GGUF cannot express.
    convert: fn(&ProjectorSettings, &mut KeyWriter) -> Result<(), String>,
}

impl Projector {
    /// The value of `general.architecture` in a projector's file.
    pub const ARCHITECTURE: &str = "clip";

    /// Whether `metadata` is that of a projector's file.
    pub fn is_described_by(metadata: &Metadata) -> bool {
        metadata.architecture().is_ok_and(|name| name == Self::ARCHITECTURE)
    }

    /// Finds the projector of a checkpoint, from the whole of its config.json.
    pub fn of_config(root: &Config) -> Option<&'static Self> {
        let model_type: String = root.optional("model_type").ok()??;
        ALL.iter()
            .find(|projector| projector.model_types.contains(&&*model_type))
    }

    /// Finds the projector that the metadata of a file names.
    pub fn of_metadata(metadata: &Metadata) -> Option<&'static Self> {
        let name = projector_type(metadata)?;
        ALL.iter().find(|projector| projector.name == name)
    }

    /// Writes the `clip.*` keys, from a checkpoint's config.json and the settings of its image processor.
    pub fn write_keys(
        &self,
        root: Config,
        processor: Config,
        text_width: u32,
        keys: &mut KeyWriter,
    ) -> Result<(), String> {
        let settings = ProjectorSettings {
            vision: root.child("vision_config")?.with_default_settings(self.defaults),
            root,
            processor,
            text_width,
        };
        let vision = &settings.vision;
        keys.set("has_vision_encoder", true);
        keys.set("projector_type", self.name);
        keys.set("vision.projection_dim", text_width);
        keys.set_if_some("vision.image_size", vision.optional::<u32>("image_size")?);
        keys.set("vision.patch_size", vision.required::<u32>("patch_size")?);
        vision.ensure_value("num_channels", 3)?;
        write_tower_sizes(vision, "vision", self.count_settings, keys)?;
        self.write_pixel_statistics(&settings.processor, keys)?;
        (self.convert)(&settings, keys)
    }

    fn write_pixel_statistics(&self, processor: &Config, keys: &mut KeyWriter) -> Result<(), String> {
        let [usual_mean, usual_std] = self.pixel_statistics;
        let mut mean = processor.optional("image_mean")?.unwrap_or(usual_mean);
        let mut std = processor.optional("image_std")?.unwrap_or(usual_std);
        if processor.optional("do_normalize")? == Some(false) {
            (mean, std) = ([0.0; 3], [1.0; 3]);
        }
        keys.set("vision.image_mean", Value::array(ValueType::F32, mean));
        keys.set("vision.image_std", Value::array(ValueType::F32, std));
        Ok(())
    }

    /// Returns the type that the tensor `name` must have in a file whose matrices are `base_type`, if it has no choice.
    pub fn fixed_type(&self, name: &str, base_type: TensorType) -> Option<TensorType> {
        if let Some(&(_, ty)) = self.fixed_types.iter().find(|(part, _)| name.contains(part)) {
            return Some(ty);
        }
        // llama.cpp has convolutions only in these two types.
        let is_convolution = name.contains("patch_embd") || name.contains("patch_merger");
        if is_convolution && base_type == TensorType::F16 && name.contains(".weight") {
            Some(TensorType::F16)
        } else if is_convolution || name.contains("position_embd") {
            Some(TensorType::F32)
        } else {
            None
        }
    }
}

/// Writes the sizes of a tower, whose keys are under `clip.{modality}`. `layers` and `heads` name two of its settings.
fn write_tower_sizes(
    tower: &Config,
    modality: &str,
    [layers, heads]: [&str; 2],
    keys: &mut KeyWriter,
) -> Result<(), String> {
    for (key, setting) in [
        ("embedding_length", "hidden_size"),
        ("feed_forward_length", "intermediate_size"),
        ("block_count", layers),
        ("attention.head_count", heads),
    ] {
        keys.set(&format!("{modality}.{key}"), tower.required::<u32>(setting)?);
    }
    let epsilon: Option<f32> = tower.first_present(&["layer_norm_eps", "rms_norm_eps"])?;
    keys.set(
        &format!("{modality}.attention.layer_norm_epsilon"),
        epsilon.unwrap_or(1e-6),
    );
    Ok(())
}

/// Writes the key for the activation that the tower's `setting` names.
fn write_activation(tower: &Config, setting: &str, keys: &mut KeyWriter) -> Result<(), String> {
    match tower.required::<String>(setting)?.as_str() {
        "gelu" | "gelu_new" | "gelu_pytorch_tanh" => keys.set("use_gelu", true),
        "silu" | "swish" => keys.set("use_silu", true),
        // This is what llama.cpp uses if neither key is there.
        "quick_gelu" => {}
        other => return Err(format!("{setting} is {other:.40}, which GGUF cannot express")),
    }
    Ok(())
}

/// Refuses a tower whose heads are not as wide as llama.cpp takes them to be, or whose RoPE has another base than `base`.
fn check_heads_and_rope(tower: &Config, base: f64) -> Result<(), String> {
    tower.ensure_value("head_dim", tower.hidden_size_per_head()?)?;
    tower.rope_settings("full_attention")?.ensure_value("rope_theta", base)
}
