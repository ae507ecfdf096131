//! Describes the head that makes an embedding model or a reranker of a transformer: how the states of a text's tokens are
//! pooled into one vector, and the dense layers or the classifier that follow.

use super::tensors::ExpectedTensor;
use super::{KeyWriter, Keys};
use crate::gguf::{Metadata, Value, ValueType};

/// The stems of the dense layers, in the order in which they follow the pooling. The numbers are those of their modules in
/// sentence-transformers.
pub(crate) const DENSE_STEMS: [&str; 2] = ["dense_2", "dense_3"];
/// The key for the length to which the original cuts a text, if that is less than its context. llama.cpp ignores it.
const MAX_TOKENS_KEY: &str = "max_sequence_length";

/// How the states of a text's tokens become one vector. The discriminants are the values of GGUF's `pooling_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Pooling {
    /// The vector is the mean over all tokens.
    Mean = 1,
    /// The vector is the state of the first token.
    Cls = 2,
    /// The vector is the state of the last token.
    Last = 3,
    /// The model is a reranker, whose classifier turns a query and a document into a score.
    Rank = 4,
}

impl Pooling {
    /// Reads a model's `pooling_type`. A language model has none.
    pub(crate) fn of(metadata: &Metadata) -> Option<Self> {
        let id: u32 = Keys::new(metadata).ok()?.optional("pooling_type").ok()??;
        [Self::Mean, Self::Cls, Self::Last, Self::Rank]
            .into_iter()
            .find(|&pooling| pooling as u32 == id)
    }
}

/// A family's language models that judge a document by answering a question about it.
pub(crate) struct PromptedReranker {
    /// The name by which such a checkpoint is recognised, since its config is that of any language model.
    pub name: &'static str,
    /// The two answers, with the one for a relevant document first.
    pub answers: [&'static str; 2],
    /// The prompt that the model was trained with, in which `{query}` and `{document}` are replaced.
    pub template: &'static str,
}

impl PromptedReranker {
    /// The key that holds the prompt in GGUF.
    pub const TEMPLATE_KEY: &str = "tokenizer.chat_template.rerank";
}

/// What follows a model's last layer, if it is used for embedding or reranking.
#[derive(Clone, Default)]
pub(crate) struct Head {
    pub pooling: Option<Pooling>,
    /// The inputs and outputs of each dense layer.
    pub dense: Vec<[usize; 2]>,
    /// The names of the classifier's outputs.
    pub labels: Vec<String>,
    /// The length to which the original cuts a text, if that is less than its context.
    pub max_tokens: Option<usize>,
}

impl Head {
    pub fn read(metadata: &Metadata) -> Result<Self, String> {
        let keys = Keys::new(metadata)?;
        let mut dense = Vec::new();
        for stem in DENSE_STEMS {
            if keys.optional::<usize>(&format!("{stem}_feat_in"))?.is_some() {
                dense.push([
                    keys.size(&format!("{stem}_feat_in"))?,
                    keys.size(&format!("{stem}_feat_out"))?,
                ]);
            }
        }
        Ok(Self {
            pooling: Pooling::of(metadata),
            dense,
            labels: keys.optional("classifier.output_labels")?.unwrap_or_default(),
            max_tokens: keys.optional(MAX_TOKENS_KEY)?,
        })
    }

    pub fn write(&self, keys: &mut KeyWriter) {
        keys.set_if_some("pooling_type", self.pooling.map(|pooling| pooling as u32));
        keys.set_if_some(MAX_TOKENS_KEY, self.max_tokens.map(|tokens| tokens as u32));
        for (stem, &[inputs, outputs]) in DENSE_STEMS.iter().zip(&self.dense) {
            keys.set(&format!("{stem}_feat_in"), inputs as u32);
            keys.set(&format!("{stem}_feat_out"), outputs as u32);
        }
        if !self.labels.is_empty() {
            keys.set(
                "classifier.output_labels",
                Value::array(ValueType::String, self.labels.clone()),
            );
        }
    }

    /// Whether the tensor `name` belongs to a head. No logit of a language model depends on such a tensor.
    pub fn has_tensor(name: &str) -> bool {
        name.starts_with("cls.") || DENSE_STEMS.iter().any(|stem| name.starts_with(stem))
    }

    /// Lists the head's tensors, in a model whose residual stream is `width` wide.
    pub(super) fn expected_tensors(&self, width: usize) -> Vec<ExpectedTensor> {
        let outputs = self.labels.len().max(1);
        let mut tensors = vec![
            ExpectedTensor::optional("cls.weight", &[width, width]),
            ExpectedTensor::optional("cls.bias", &[width]),
            ExpectedTensor::optional("cls.output.weight", &[width, outputs]),
            ExpectedTensor::optional("cls.output.bias", &[outputs]),
        ];
        let mut inputs = width;
        for (stem, &[_, outputs]) in DENSE_STEMS.iter().zip(&self.dense) {
            tensors.push(ExpectedTensor::required(&format!("{stem}.weight"), &[inputs, outputs]));
            inputs = outputs;
        }
        tensors
    }
}
