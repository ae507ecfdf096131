//! Presents a checkpoint's vision tower, and any audio tower, as the GGUF projector that they convert to.
//!
//! What each kind of projector needs is described in `arch/projectors`. `open` calls [`Towers::convert`] last, because a
//! projector may need the text model's finished vocabulary and embedding.

use super::layout::{map_values, permute_for_rope};
use super::{MODEL_CONFIG, tensor_names};
use crate::arch::{Config, KeyWriter, Keys, Projector, ProjectorFile, TensorChange};
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::Progress;
use crate::common::text;
use crate::gguf::{Metadata, TensorType};
use crate::source::folder::Folder;
use crate::source::{Source, Tensor};

/// The endings of a tensor's name that carry over to GGUF. The last four are the bounds of a clamp.
const SUFFIXES: [&str; 6] = [
    ".weight",
    ".bias",
    ".input_min",
    ".input_max",
    ".output_min",
    ".output_max",
];

/// The towers of a checkpoint, as it stores them.
pub(in crate::source) struct Towers {
    pub projector: &'static Projector,
    /// The whole of config.json.
    pub root_config: Config,
    pub tensors: Vec<Tensor>,
}

impl Towers {
    /// Builds the projector that goes with `text_model`. `folders` are those of any adapters, and then the checkpoint's.
    pub fn convert(&self, text_model: &Source, folders: &[&Folder], progress: &dyn Progress) -> Result<Source> {
        let path = &text_model.path;
        let metadata = self.convert_settings(text_model, folders, progress)?;
        let mut tensors = Vec::new();
        for tensor in &self.tensors {
            tensors.extend(convert_tensor(&metadata, tensor.clone())?);
        }
        if let Some((token, name)) = self.projector.copied_token {
            tensors.push(embedding_of_token(text_model, token, name)?);
        }
        let source = Source {
            is_checkpoint: true,
            ..Source::new(path, metadata, tensors, Vec::new())?
        };
        let file = ProjectorFile::new(&source.metadata, source.shapes());
        let mut problems = file.faults(self.projector);
        if problems.is_empty() {
            problems = file.misfits(&text_model.metadata).in_file(path)?;
        }
        if !problems.is_empty() {
            return Err(Error::file(path, text::abbreviated_list(&problems)));
        }
        Ok(source)
    }

    fn convert_settings(&self, text_model: &Source, folders: &[&Folder], progress: &dyn Progress) -> Result<Metadata> {
        let mut metadata = Metadata::default();
        for (key, value) in text_model.metadata.iter() {
            if key.starts_with("general.") && !key.starts_with("general.sampling.") {
                metadata.set(key, value.clone());
            }
        }
        metadata.replace("general.architecture", Projector::ARCHITECTURE);
        metadata.replace("general.type", "mmproj");

        let processor = read_image_processor(folders)?.unwrap_or_else(|| {
            progress.note(&format!(
                "{}: it has no preprocessor_config.json, so its projector prepares pictures as the released models do",
                text_model.path.display()
            ));
            Config::default()
        });
        let text_width = Keys::new(&text_model.metadata)
            .and_then(|keys| keys.required("embedding_length"))
            .in_file(&text_model.path)?;
        let mut keys = KeyWriter::new(&mut metadata, Projector::ARCHITECTURE);
        self.projector
            .write_keys(self.root_config.clone(), processor, text_width, &mut keys)
            .in_file(&folders[folders.len() - 1].path(MODEL_CONFIG))?;
        Ok(metadata)
    }
}

/// Reads the settings of the image processor from the first folder that has any. Newer versions of transformers keep
/// them inside processor_config.json.
fn read_image_processor(folders: &[&Folder]) -> Result<Option<Config>> {
    const PROCESSOR_CONFIG: &str = "processor_config.json";
    for folder in folders {
        let processor: Config = folder.read_json(PROCESSOR_CONFIG)?.unwrap_or_default();
        let nested = processor.optional("image_processor");
        if let Some(settings) = nested.in_file(&folder.path(PROCESSOR_CONFIG))? {
            return Ok(Some(settings));
        }
        if let Some(settings) = folder.read_json("preprocessor_config.json")? {
            return Ok(Some(settings));
        }
    }
    Ok(None)
}

/// Copies the text model's embedding of `token` into a vector called `name`.
fn embedding_of_token(text_model: &Source, token: &str, name: &str) -> Result<Tensor> {
    let tokens = text_model.metadata.tokens();
    let id = tokens.and_then(|tokens| tokens.iter().position(|text| text.as_text().as_deref() == Some(token)));
    let (Some(id), Some(embedding)) = (id, text_model.tensor("token_embd.weight")) else {
        return Err(Error::file(
            &text_model.path,
            format!("its vocabulary lacks the token {token}"),
        ));
    };
    let values = embedding.values(id..id + 1);
    Ok(Tensor::from_values(
        name,
        &[values.len()],
        &values,
        embedding.file.clone(),
    ))
}

/// Renames one tensor of a tower, and makes any change that GGUF needs. `metadata` is the projector's. The result is
/// empty if the tensor is dropped.
pub(in crate::source) fn convert_tensor(metadata: &Metadata, mut tensor: Tensor) -> Result<Vec<Tensor>> {
    let projector = Projector::of_metadata(metadata).expect("the metadata was written for a known projector");
    let Some(name) = gguf_name(projector, metadata, &tensor)? else {
        return Ok(Vec::new());
    };
    tensor_names::check_holds_weights(&tensor)?;
    tensor.name = name;
    // GGUF has no scalars.
    if tensor.shape.is_empty() {
        tensor.shape = vec![1];
    }
    match projector
        .changes
        .iter()
        .find(|(ending, _)| tensor.name.ends_with(ending))
    {
        Some(&(_, change)) => apply_change(change, metadata, tensor),
        None => Ok(vec![tensor]),
    }
}

/// Looks up the GGUF name of `tensor`. It returns `None` for one that is dropped.
fn gguf_name(projector: &Projector, metadata: &Metadata, tensor: &Tensor) -> Result<Option<String>> {
    if tensor_names::is_unused(&tensor.name) {
        return Ok(None);
    }
    let mut name = tensor_names::normalize_name(&tensor.name).replacen("model.", "", 1);
    for (from, to) in projector.replacements {
        name = name.replace(from, to);
    }
    let mut suffix = SUFFIXES.into_iter().find(|suffix| name.ends_with(suffix)).unwrap_or("");
    name.truncate(name.len() - suffix.len());
    let mut number = name.split('.').find_map(|part| part.parse::<usize>().ok());
    if let Some(number) = number {
        name = name.replacen(&format!(".{number}."), ".#.", 1);
    }
    let unknown = || tensor.error(format!("a {} projector has no such tensor", projector.name));
    let &(_, stem) = projector
        .names
        .iter()
        .find(|(key, _)| *key == name)
        .ok_or_else(unknown)?;
    if stem.is_empty() {
        return Ok(None);
    }
    // The table gives the whole name of a parameter that belongs to no module of its own.
    if stem.ends_with(".weight") {
        suffix = "";
    }
    // A checkpoint counts its DeepStack mergers, and GGUF names each by the layer that it reads.
    if let Some(merger) = number
        && stem.starts_with("v.deepstack.")
    {
        number = Some(
            *ProjectorFile::deepstack_layers(metadata)
                .get(merger)
                .ok_or_else(unknown)?,
        );
    }
    Ok(Some(stem.replace('#', &number.unwrap_or(0).to_string()) + suffix))
}

/// Makes `change` to a tensor that has its GGUF name. Shapes here are in GGUF's order.
fn apply_change(change: TensorChange, metadata: &Metadata, mut tensor: Tensor) -> Result<Vec<Tensor>> {
    let size = |key: &str| Keys::new(metadata)?.size(key);
    let wrong_shape = tensor.error(format!("its shape, {:?}, does not fit the tower", tensor.shape));
    match change {
        TensorChange::AddOne => Ok(vec![map_values(&tensor, |weight| weight + 1.0)]),
        TensorChange::Softplus => Ok(vec![map_values(&tensor, |x| x.max(0.0) + (-x.abs()).exp().ln_1p())]),
        TensorChange::PermuteForRope => {
            let width = size("vision.embedding_length").in_file(&tensor.file)?;
            let heads = size("vision.attention.head_count").in_file(&tensor.file)?;
            Ok(vec![permute_for_rope(tensor, width.div_ceil(heads))?])
        }
        TensorChange::SplitFrames => split_frames(&tensor).ok_or(wrong_shape),
        TensorChange::LinearToConvolution => {
            let patch_size = size("vision.patch_size").in_file(&tensor.file)?;
            Ok(vec![linear_to_convolution(&tensor, patch_size).ok_or(wrong_shape)?])
        }
        TensorChange::DropMiddleAxis => {
            let [taps, 1, channels] = tensor.shape[..] else {
                return Err(wrong_shape);
            };
            tensor.shape = vec![taps, channels];
            tensor.ty = TensorType::F32;
            Ok(vec![tensor])
        }
    }
}

fn split_frames(tensor: &Tensor) -> Option<Vec<Tensor>> {
    let [width, height, 2, colours, outputs] = tensor.shape[..] else {
        return None;
    };
    let values = tensor.values(0..tensor.row_count());
    let mut frames = Vec::new();
    for (frame, ending) in ["", ".1"].into_iter().enumerate() {
        let kernels: Vec<&[f32]> = values.chunks(width * height).skip(frame).step_by(2).collect();
        let name = format!("{}{ending}", tensor.name);
        let shape = [width, height, colours, outputs];
        frames.push(Tensor::from_values(
            &name,
            &shape,
            &kernels.concat(),
            tensor.file.clone(),
        ));
    }
    Some(frames)
}

fn linear_to_convolution(tensor: &Tensor, patch_size: usize) -> Option<Tensor> {
    const COLOURS: usize = 3;
    if tensor.shape.len() != 2 || tensor.row_len() != patch_size * patch_size * COLOURS {
        return None;
    }
    let mut planes = Vec::new();
    for row in tensor.values(0..tensor.row_count()).chunks(tensor.row_len()) {
        for colour in 0..COLOURS {
            planes.extend(row.iter().skip(colour).step_by(COLOURS));
        }
    }
    let shape = [patch_size, patch_size, COLOURS, tensor.row_count()];
    Some(Tensor::from_values(&tensor.name, &shape, &planes, tensor.file.clone()))
}
