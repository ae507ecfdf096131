//! The weights of one layer.

use super::feed_forward::FeedForward;
use super::mixer::{self, Mixer};
use super::norm::Norm;
use super::tensor_loader::TensorLoader;
use crate::arch::Hyperparameters;
use crate::ops::Linear;
use crate::source::Source;

pub(crate) struct Layer {
    pub(super) index: usize,
    pub(super) mixer_norm: Norm,
    pub(super) mixer: Box<dyn Mixer>,
    pub(super) post_mixer_norm: Option<Norm>,
    /// Their results are added.
    pub(super) feed_forwards: Vec<FeedForward>,
    pub(super) post_feed_forward_norm: Option<Norm>,
    pub(super) own_embedding: Option<OwnEmbedding>,
    pub(super) output_scale: Option<f32>,
}

/// Mixes a layer's own embedding of each token into the residual.
pub(super) struct OwnEmbedding {
    pub gate: Linear,
    pub projection: Linear,
    pub norm: Norm,
}

impl Layer {
    pub fn load(source: &Source, hyperparameters: &Hyperparameters, index: usize) -> Self {
        Self::find(
            TensorLoader::new(source, hyperparameters, Some(index)),
            hyperparameters,
            index,
        )
    }

    /// With its matrices copied, to about 12 bits, into the form that is fastest for very many tokens.
    pub fn load_packed(source: &Source, hyperparameters: &Hyperparameters, index: usize) -> Self {
        let mut find = TensorLoader::new(source, hyperparameters, Some(index));
        find.packs = true;
        Self::find(find, hyperparameters, index)
    }

    fn find(find: TensorLoader, hyperparameters: &Hyperparameters, index: usize) -> Self {
        let own_embedding = find.optional_matrix("inp_gate").map(|gate| OwnEmbedding {
            gate,
            projection: find.matrix("proj", 0),
            norm: find.norm("post_norm"),
        });
        Self {
            index,
            mixer_norm: find.norm("attn_norm"),
            mixer: mixer::load(&find, hyperparameters, index),
            post_mixer_norm: hyperparameters
                .family
                .post_norms
                .then(|| find.norm("post_attention_norm")),
            feed_forwards: FeedForward::load(&find, hyperparameters, index),
            post_feed_forward_norm: find.optional_norm("post_ffw_norm"),
            own_embedding,
            output_scale: find.optional_vector("layer_output_scale.weight").map(|scale| scale[0]),
        }
    }

    pub fn matrices(&self) -> Vec<&Linear> {
        let mut matrices = self.mixer.readers();
        matrices.push(self.mixer.output());
        matrices.extend(self.feed_forwards.iter().flat_map(FeedForward::matrices));
        matrices.extend(self.own_embedding.iter().flat_map(|own| [&own.gate, &own.projection]));
        matrices
    }
}
