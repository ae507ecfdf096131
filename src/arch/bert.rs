//! Describes GGUF's `bert` architecture, which covers BERT (Devlin et al., arXiv 1810.04805) and XLM-RoBERTa.
//!
//! It is no [`Family`](super::Family), because it shares almost nothing with the decoders. Its positions are learned, every
//! token sees the whole text, and a LayerNorm follows each residual sum.

use super::embedding::Head;
use super::tensors::{ExpectedTensor, compare_tensors};
use super::{Config, KeyWriter, Keys};
use crate::gguf::Metadata;

/// The values that transformers gives to the settings that a config leaves out.
const DEFAULTS: &str = r#"{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
    "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12}"#;
/// The ending of the name of a class with a classifier on the whole text, which rerankers have.
const CLASSIFIER_CLASS: &str = "ForSequenceClassification";
/// The endings of the names of the classes whose heads, if they have any, serve only training.
const ENCODER_CLASSES: [&str; 3] = ["Model", "ForMaskedLM", "ForPreTraining"];

/// The dimensions of a BERT model.
pub(crate) struct Bert {
    pub width: usize,
    pub feed_forward_width: usize,
    pub heads: usize,
    pub layer_count: usize,
    /// The number of positions that have an embedding.
    pub context: usize,
    pub vocabulary: usize,
    /// The number of embeddings that say which text of a pair a token belongs to.
    pub token_types: usize,
    /// The epsilon of every LayerNorm.
    pub epsilon: f32,
    pub head: Head,
}

impl Bert {
    /// The value of `general.architecture`.
    pub const ARCHITECTURE: &str = "bert";

    /// Maps checkpoint names to GGUF stems, in the form of [`COMMON_NAMES`](super::COMMON_NAMES).
    pub const NAMES: &[(&str, &str)] = &[
        ("embeddings.word_embeddings", "token_embd"),
        ("embeddings.position_embeddings", "position_embd"),
        ("embeddings.token_type_embeddings", "token_types"),
        ("embeddings.LayerNorm", "token_embd_norm"),
        ("~.attention.self.query", "attn_q"),
        ("~.attention.self.key", "attn_k"),
        ("~.attention.self.value", "attn_v"),
        ("~.attention.output.dense", "attn_output"),
        ("~.attention.output.LayerNorm", "attn_output_norm"),
        ("~.intermediate.dense", "ffn_up"),
        ("~.output.dense", "ffn_down"),
        ("~.output.LayerNorm", "layer_output_norm"),
        // BERT's classifier reads the pooler, and XLM-RoBERTa's has the same layer inside itself.
        ("pooler.dense", "cls"),
        ("classifier", "cls.output"),
        ("classifier.dense", "cls"),
        ("classifier.out_proj", "cls.output"),
    ];

    /// Whether `metadata` is that of a BERT model.
    pub fn is_described_by(metadata: &Metadata) -> bool {
        metadata.architecture().is_ok_and(|name| name == Self::ARCHITECTURE)
    }

    /// Whether a checkpoint's config.json is that of a BERT model.
    pub fn is_configured_by(config: &Config) -> bool {
        let model_type: Option<String> = config.optional("model_type").unwrap_or_default();
        matches!(model_type.as_deref(), Some("bert" | "xlm-roberta"))
    }

    /// Returns how many rows of a checkpoint's position embedding come before that of the first token. XLM-RoBERTa counts
    /// positions from just after its padding token's id.
    pub fn unused_positions(config: &Config) -> Result<usize, String> {
        if config.required::<String>("model_type")? == "bert" {
            return Ok(0);
        }
        Ok(config.optional::<u32>("pad_token_id")?.unwrap_or(1) as usize + 1)
    }

    /// Whether a checkpoint has a classifier on the whole text. A head of any other kind is refused.
    pub fn has_classifier(config: &Config) -> Result<bool, String> {
        let classes: Vec<String> = config.optional("architectures")?.unwrap_or_default();
        match classes.first() {
            Some(class) if class.ends_with(CLASSIFIER_CLASS) => Ok(true),
            Some(class) if !ENCODER_CLASSES.iter().any(|ending| class.ends_with(ending)) => {
                Err(format!("GGUF has no place for the head of a {class:.80}"))
            }
            _ => Ok(false),
        }
    }

    /// Writes the hyperparameters as GGUF keys, or refuses a setting that GGUF cannot express.
    pub fn write_keys(config: &Config, keys: &mut KeyWriter) -> Result<(), String> {
        let config = config.clone().with_default_settings(DEFAULTS);
        config.ensure_value("hidden_act", "gelu")?;
        config.ensure_value("position_embedding_type", "absolute")?;
        config.ensure_value("is_decoder", false)?;
        let positions: u32 = config.required("max_position_embeddings")?;
        let context = (positions as usize).saturating_sub(Self::unused_positions(&config)?);
        keys.set("block_count", config.required::<u32>("num_hidden_layers")?);
        keys.set("context_length", context as u32);
        keys.set("embedding_length", config.required::<u32>("hidden_size")?);
        keys.set("feed_forward_length", config.required::<u32>("intermediate_size")?);
        keys.set("attention.head_count", config.required::<u32>("num_attention_heads")?);
        keys.set(
            "attention.layer_norm_epsilon",
            config.required::<f32>("layer_norm_eps")?,
        );
        keys.set("attention.causal", false);
        let token_types: u32 = config.required("type_vocab_size")?;
        keys.metadata.set("tokenizer.ggml.token_type_count", token_types);
        Ok(())
    }

    /// Reads and checks the hyperparameters of a model whose metadata includes its vocabulary.
    pub fn read(metadata: &Metadata) -> Result<Self, String> {
        let keys = Keys::new(metadata)?;
        let Some(tokens) = metadata.tokens() else {
            return Err("key tokenizer.ggml.tokens is missing, or is not an array".into());
        };
        let bert = Self {
            width: keys.size("embedding_length")?,
            feed_forward_width: keys.size("feed_forward_length")?,
            heads: keys.size("attention.head_count")?,
            layer_count: keys.layer_count()?,
            context: keys.size("context_length")?,
            vocabulary: tokens.len(),
            token_types: metadata.required("tokenizer.ggml.token_type_count")?,
            epsilon: keys.required("attention.layer_norm_epsilon")?,
            head: Head::read(metadata)?,
        };
        if bert.vocabulary == 0 || bert.token_types == 0 {
            return Err("the vocabulary is empty, or there are no token types".into());
        }
        if !bert.width.is_multiple_of(bert.heads) {
            return Err(format!(
                "a width of {} does not divide into {} heads",
                bert.width, bert.heads
            ));
        }
        Ok(bert)
    }

    /// Returns a message for each of a model's tensors that is missing, has the wrong shape or is unexpected.
    pub fn tensor_faults<'a>(&self, tensors: impl Iterator<Item = (&'a str, &'a [usize])>) -> Vec<String> {
        let (width, hidden) = (self.width, self.feed_forward_width);
        let mut expected = self.head.expected_tensors(width);
        for (stem, rows) in [
            ("token_embd", self.vocabulary),
            ("position_embd", self.context),
            ("token_types", self.token_types),
        ] {
            expected.push(ExpectedTensor::required(&format!("{stem}.weight"), &[width, rows]));
        }
        let mut add_with_bias = |stem: String, shape: &[usize]| {
            expected.push(ExpectedTensor::required(&format!("{stem}.weight"), shape));
            expected.push(ExpectedTensor::required(
                &format!("{stem}.bias"),
                &shape[shape.len() - 1..],
            ));
        };
        add_with_bias("token_embd_norm".into(), &[width]);
        for layer in 0..self.layer_count {
            for stem in ["attn_q", "attn_k", "attn_v", "attn_output"] {
                add_with_bias(format!("blk.{layer}.{stem}"), &[width, width]);
            }
            add_with_bias(format!("blk.{layer}.attn_output_norm"), &[width]);
            add_with_bias(format!("blk.{layer}.ffn_up"), &[width, hidden]);
            add_with_bias(format!("blk.{layer}.ffn_down"), &[hidden, width]);
            add_with_bias(format!("blk.{layer}.layer_output_norm"), &[width]);
        }
        compare_tensors(expected, tensors.collect(), Self::ARCHITECTURE)
    }
}
