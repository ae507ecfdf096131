//! Checks a projector's keys and tensors, and whether it fits a given text model.

use std::collections::{BTreeMap, BTreeSet};

use super::Projector;
use crate::arch::{Keys, layer_of};
use crate::gguf::Metadata;

/// The whole-number keys that llama.cpp needs for each tower.
const TOWER_SIZES: [&str; 4] = [
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
    "projection_dim",
];

/// Returns the kind of projector that a file's metadata names, such as `gemma3`.
pub(crate) fn projector_type(metadata: &Metadata) -> Option<String> {
    let keys = [
        "clip.projector_type",
        "clip.vision.projector_type",
        "clip.audio.projector_type",
    ];
    keys.into_iter().find_map(|key| metadata.optional(key).ok()?)
}

/// The header of a projector's file.
pub(crate) struct ProjectorFile<'a> {
    metadata: &'a Metadata,
    /// The shape of each tensor, by name.
    shapes: BTreeMap<&'a str, &'a [usize]>,
}

impl<'a> ProjectorFile<'a> {
    pub fn new(metadata: &'a Metadata, shapes: impl Iterator<Item = (&'a str, &'a [usize])>) -> Self {
        Self {
            metadata,
            shapes: shapes.collect(),
        }
    }

    /// Whether the file says that it has a tower for `modality`, which is `vision` or `audio`.
    pub fn has_tower(&self, modality: &str) -> bool {
        self.metadata.optional(&format!("clip.has_{modality}_encoder")) == Ok(Some(true))
    }

    /// Returns the width of the embeddings that the projector makes, which must be the text model's.
    pub fn output_width(&self) -> Option<usize> {
        let Some(projector) = Projector::of_metadata(self.metadata) else {
            let keys = ["clip.vision.projection_dim", "clip.audio.projection_dim"];
            return keys.into_iter().find_map(|key| self.metadata.optional(key).ok()?);
        };
        let (matrix, dimension) = projector.output;
        self.shapes.get(matrix)?.get(dimension).copied()
    }

    /// Returns the layers of the vision tower that have a DeepStack merger.
    pub fn deepstack_layers(metadata: &Metadata) -> Vec<usize> {
        let flags: Vec<bool> = metadata.required("clip.vision.is_deepstack_layers").unwrap_or_default();
        (0..flags.len()).filter(|&layer| flags[layer]).collect()
    }

    /// Returns a message for each key or tensor that is missing or wrong, in a file that holds a `projector`.
    pub fn faults(&self, projector: &Projector) -> Vec<String> {
        let mut faults = Vec::new();
        let mut required: Vec<String> = projector.required.iter().map(|&name| name.into()).collect();
        required.push(projector.output.0.into());
        for layer in Self::deepstack_layers(self.metadata) {
            required.extend(["norm", "fc1", "fc2"].map(|stem| format!("v.deepstack.{layer}.{stem}.weight")));
        }
        faults.extend(self.check_image_keys().err());
        faults.extend(self.check_tower("vision", "v.", projector.required_in_layers).err());
        if self.has_tower("audio") {
            required.push("mm.a.input_projection.weight".into());
            faults.extend(self.check_tower("audio", "a.", &["attn_q", "attn_out", "ffn_up"]).err());
        }
        for name in required {
            if !self.shapes.contains_key(&*name) {
                faults.push(format!("tensor {name} is missing"));
            }
        }
        faults
    }

    fn check_image_keys(&self) -> Result<(), String> {
        let keys = Keys::new(self.metadata)?;
        keys.size("vision.image_size")?;
        keys.size("vision.patch_size")?;
        let mean: Vec<f32> = keys.required("vision.image_mean")?;
        let std: Vec<f32> = keys.required("vision.image_std")?;
        if mean.len() < 3 || std.len() < 3 || std.contains(&0.0) {
            return Err(
                "clip.vision.image_mean and image_std must have a usable value for each of three colours".into(),
            );
        }
        Ok(())
    }

    /// Checks the keys of one tower, whose tensors' names start with `prefix`. Each of its layers must have the weights
    /// `required_stems`, and the same tensors as the first.
    fn check_tower(&self, modality: &str, prefix: &str, required_stems: &[&str]) -> Result<(), String> {
        let keys = Keys::new(self.metadata)?;
        for key in TOWER_SIZES {
            keys.size(&format!("{modality}.{key}"))?;
        }
        keys.required::<f32>(&format!("{modality}.attention.layer_norm_epsilon"))?;
        let layer_count = keys.size(&format!("{modality}.block_count"))?;
        let width = keys.size(&format!("{modality}.embedding_length"))?;

        let mut layers = BTreeMap::<usize, BTreeMap<&str, &[usize]>>::new();
        for (name, &shape) in &self.shapes {
            if let Some((layer, rest)) = name.strip_prefix(prefix).and_then(layer_of) {
                layers.entry(layer).or_default().insert(rest, shape);
            }
        }
        if !layers.keys().copied().eq(0..layer_count) {
            let found = layers.len();
            return Err(format!(
                "the {modality} tower is to have {layer_count} layers, but it has tensors for {found}"
            ));
        }
        let first = &layers[&0];
        let mut names: BTreeSet<String> = required_stems.iter().map(|stem| format!("{stem}.weight")).collect();
        names.extend(first.keys().map(|&name| name.to_owned()));
        for (layer, tensors) in &layers {
            for name in &names {
                let Some(shape) = tensors.get(&**name) else {
                    return Err(format!("tensor {prefix}blk.{layer}.{name} is missing"));
                };
                if *shape != first[&**name] || (name == "attn_out.weight" && shape.get(1) != Some(&width)) {
                    return Err(format!(
                        "tensor {prefix}blk.{layer}.{name} has the shape {shape:?}, which does not fit the tower"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Returns each reason why the projector cannot serve the text model that has the metadata `model`.
    pub fn misfits(&self, model: &Metadata) -> Result<Vec<String>, String> {
        let keys = Keys::new(model)?;
        let mut misfits = Vec::new();
        if let Some(projector) = Projector::of_metadata(self.metadata)
            && !projector.text_families.contains(&&*keys.architecture)
        {
            misfits.push(format!(
                "a {} projector is for the family {}, and the model's is {:.40}",
                projector.name,
                projector.text_families.join(" or "),
                keys.architecture
            ));
        }
        let model_width: usize = keys.required("embedding_length")?;
        match self.output_width() {
            Some(width) if width == model_width => {}
            Some(width) => misfits.push(format!(
                "its embeddings are {width} wide, and the model's are {model_width}"
            )),
            None => misfits.push("it does not show how wide its embeddings are".into()),
        }
        let offered = Self::deepstack_layers(self.metadata).len();
        let expected: usize = keys.optional("n_deepstack_layers")?.unwrap_or(0);
        if offered != expected {
            misfits.push(format!(
                "it has DeepStack features for {offered} layers, and the model takes them for {expected}"
            ));
        }
        Ok(misfits)
    }
}
