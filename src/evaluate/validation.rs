//! Runs a validation, which compares quantized models with their original, the base model, and builds the [`Report`].
//!
//! It scores all models on the same texts, compares their tokenizers with the base's, applies the user's thresholds,
//! and words a verdict for each model. `validate`, `perplexity` and a quantization job with validation all go through
//! it.

use super::Score;
use super::dominance::{Candidate, Dominance, dominance};
use super::options::Options;
use super::report::{Comparison, Failure, ModelInfo, Report, TextComparison};
use super::scorer::Scorer;
use super::statistics::{Figures, perplexity};
use super::texts::Text;
use super::tokenizers::{self, Difference};
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::{Progress, Unit};
use crate::engine::Model;
use crate::source::Source;
use crate::sys::mapped;
use crate::tokenizer::{Token, Tokenizer};

/// A base model with fewer bits per weight than this is itself quantized.
const UNQUANTIZED_BITS: f64 = 16.0;

/// A validation whose texts have been read and tokenized, and which is ready to run. Creating one finds everything that
/// can be wrong with the texts and the base model, so a long job can do that before it starts.
pub(crate) struct Validation<'a> {
    options: &'a Options,
    /// The base model's tokenizer, whose token ids are fed to every model.
    tokenizer: Tokenizer,
    texts: Vec<Text>,
    /// The token ids, indexed by text, then by chunk, and then by position.
    chunks: Vec<Vec<Vec<Token>>>,
}

/// The scores of one model, indexed by text and then by token.
type ModelScores = Vec<Vec<Score>>;

/// The wording of how a model compares with the base.
struct Verdict {
    /// A few words for a table or a plot, such as "very close".
    short: String,
    /// The rest of a sentence that begins with the model's name, such as "is very close to the base".
    predicate: String,
}

/// Describes a mean KL divergence in a short and in a long form. The boundaries are a rule of thumb.
fn describe_divergence(kld_mean: f64) -> (&'static str, &'static str) {
    match kld_mean {
        0.0 => ("identical", "identical to the base"),
        ..0.005 => ("practically the same", "practically the same as the base"),
        ..0.03 => ("very close", "very close to the base"),
        ..0.1 => ("close", "close to the base; fine for most uses"),
        ..0.3 => ("noticeably worse", "noticeably worse than the base, but usable"),
        ..1.0 => ("much worse", "much worse than the base"),
        _ => ("broken", "broken: it no longer behaves like the base"),
    }
}

impl<'a> Validation<'a> {
    /// Checks the options, and reads and tokenizes the texts. It needs only the headers of `base`, and not its weights.
    pub fn new(base: &Source, options: &'a Options) -> Result<Self> {
        // Every comparison with NaN is false, so such a threshold would let every model pass.
        if options.max_kld.is_some_and(f64::is_nan) || options.max_ppl_ratio.is_some_and(f64::is_nan) {
            return Err(Error::Request("a gate must be a number".into()));
        }
        let mut texts = Text::read_all(options.text.as_deref(), &options.files)?;
        if texts.is_empty() {
            texts.push(Text::built_in());
        }
        // This fails early if ggmill cannot run the base model.
        Model::without_layers(base)?;
        let tokenizer = Tokenizer::new(&base.metadata).in_file(&base.path)?;
        let mut chunks = Vec::new();
        for text in &mut texts {
            chunks.push(text.cut_into_chunks(&tokenizer, options.context, options.chunks)?);
        }
        Ok(Self {
            options,
            tokenizer,
            texts,
            chunks,
        })
    }

    /// Compares each of `models` with `base`, which must be the model that was given to [`Self::new`], with its
    /// weights.
    pub fn run(&self, base: &Source, models: &[&Source], progress: &dyn Progress) -> Result<Report> {
        let scores = self.score(base, models, progress)?;
        let (base_scores, model_scores) = (&scores[0], &scores[1..]);
        let texts: Vec<&str> = self.texts.iter().map(|text| &*text.contents).collect();

        let mut comparisons = Vec::new();
        for (model, scores) in models.iter().zip(model_scores) {
            let differences = tokenizers::differences(base, &self.tokenizer, model, &texts);
            comparisons.push(self.compare(model, differences, scores, base_scores));
        }
        self.mark_dominated(models, &mut comparisons);

        let all_base_scores = base_scores.concat();
        let base_perplexity = perplexity(&all_base_scores);
        Ok(Report {
            base: ModelInfo::new(base, base_perplexity),
            perplexity: base_perplexity,
            models: comparisons,
            tokens: all_base_scores.len(),
            chunks: self.chunk_count(),
            context: self.options.context,
            text_names: self.texts.iter().map(|text| text.name.clone()).collect(),
        })
    }

    /// Returns the number of chunks in all texts together.
    fn chunk_count(&self) -> usize {
        self.chunks.iter().map(Vec::len).sum()
    }

    /// Loads all models and runs them over all texts. Returns the scores of the base, followed by those of each model.
    fn score(&self, base: &Source, models: &[&Source], progress: &dyn Progress) -> Result<Vec<ModelScores>> {
        let sources = [&[base], models].concat();
        let mut loaded = Vec::new();
        for source in &sources {
            let mut model = Model::load(source)?;
            model.hyperparameters.cache_types = self.options.cache_types;
            loaded.push(model);
        }
        for model in models {
            tokenizers::check_same_vocabulary(base, model)?;
        }

        let trained_context = loaded[0].hyperparameters.context;
        if self.options.context > trained_context {
            progress.note(&format!(
                "the model was trained on {trained_context} tokens of context, fewer than a chunk has"
            ));
        }
        // If the base is quantized more coarsely than every other model, the arguments are probably swapped.
        let base_bits = base.bits_per_weight();
        if base_bits < UNQUANTIZED_BITS
            && !models.is_empty()
            && models.iter().all(|model| model.bits_per_weight() > base_bits)
        {
            progress.note("the base has fewer bits than what is compared with it; it is meant to be the original");
        }

        let mut scorer = Scorer::new(loaded, self.options.context)?;
        let mut scores = vec![ModelScores::new(); sources.len()];
        progress.begin("Scoring", self.chunk_count() as u64, Unit::Steps);
        for text_chunks in &self.chunks {
            let text_scores = scorer.score(text_chunks, progress)?;
            for (model_scores, on_this_text) in scores.iter_mut().zip(text_scores) {
                model_scores.push(on_this_text);
            }
        }
        progress.end();
        // The weights are mapped, so the scores mean nothing if a file was changed while they were computed.
        for source in sources {
            mapped::check_unchanged(&source.files)?;
        }
        Ok(scores)
    }

    /// Builds the comparison of one model with the base, from the scores of both and the `differences` of their
    /// tokenizers.
    fn compare(
        &self,
        model: &Source,
        differences: Vec<Difference>,
        scores: &ModelScores,
        base_scores: &ModelScores,
    ) -> Comparison {
        let mut texts = Vec::new();
        for (index, text) in self.texts.iter().enumerate() {
            let text_scores = &scores[index];
            let figures = Figures::new(text_scores, &base_scores[index]);
            texts.push(TextComparison {
                name: text.name.clone(),
                tokens: text_scores.len(),
                perplexity: perplexity(text_scores),
                verdict: self.verdict(&figures, &differences).short,
                figures,
            });
        }

        let all_scores = scores.concat();
        let figures = Figures::new(&all_scores, &base_scores.concat());
        let perplexity = perplexity(&all_scores);
        let verdict = self.verdict(&figures, &differences);
        let failures = self.failures(&texts, &differences);
        Comparison {
            model: ModelInfo::new(model, perplexity),
            perplexity,
            figures,
            verdict: verdict.short,
            passed: failures.is_empty(),
            beaten_by: None,
            tied_with: None,
            texts,
            differences,
            failures,
            conclusion: format!("{} {}.", model.path.display(), verdict.predicate),
        }
    }

    /// Returns whether a model with these `differences` fails because of its token ids, whatever its predictions are.
    fn fails_on_token_ids(&self, differences: &[Difference]) -> bool {
        !self.options.allow_tokenizer_mismatch && differences.iter().any(|difference| difference.changes_ids)
    }

    /// Words the verdict on a model, from its mean KL divergence and the `differences` of its tokenizer.
    fn verdict(&self, figures: &Figures, differences: &[Difference]) -> Verdict {
        let (short, long) = describe_divergence(figures.kld_mean.value);
        if differences.is_empty() {
            return Verdict {
                short: short.into(),
                predicate: format!("is {long}"),
            };
        }

        let mut parts: Vec<String> = differences
            .iter()
            .map(|difference| difference.part.to_string())
            .collect();
        parts.dedup();
        let parts = parts.join(" and ");
        let details: Vec<&str> = differences.iter().map(|difference| &*difference.detail).collect();
        let details = details.join("; ");
        if self.fails_on_token_ids(differences) {
            return Verdict {
                short: format!("mismatched: another {parts}"),
                predicate: format!("will not behave like the base, since it has another {parts}: {details}"),
            };
        }
        // A model with any difference is not called identical, even if its predictions are.
        let closeness = if figures.kld_mean.value == 0.0 {
            "the same"
        } else {
            short
        };
        Verdict {
            short: format!("{closeness} in its weights, but another {parts}"),
            predicate: format!("is {closeness} in its weights, but has another {parts}: {details}"),
        }
    }

    /// Lists the reasons why a model does not pass. Each threshold must hold on each text by itself.
    fn failures(&self, texts: &[TextComparison], differences: &[Difference]) -> Vec<Failure> {
        let mut failures = Vec::new();
        if self.fails_on_token_ids(differences) {
            for difference in differences.iter().filter(|difference| difference.changes_ids) {
                failures.push(Failure::TokenIds { part: difference.part });
            }
        }
        for text in texts {
            let text_name = if texts.len() > 1 { Some(&text.name) } else { None };
            let kld = text.figures.kld_mean.value;
            if let Some(limit) = self.options.max_kld
                && kld > limit
            {
                failures.push(Failure::Kld {
                    value: kld,
                    limit,
                    text: text_name.cloned(),
                });
            }
            let ratio = text.figures.perplexity_ratio.value;
            if let Some(limit) = self.options.max_ppl_ratio
                && ratio > limit
            {
                failures.push(Failure::PerplexityRatio {
                    value: ratio,
                    limit,
                    text: text_name.cloned(),
                });
            }
        }
        failures
    }

    /// Sets `beaten_by` or `tied_with` in the comparison of each model for which another is no larger and no worse.
    fn mark_dominated(&self, models: &[&Source], comparisons: &mut [Comparison]) {
        let mut candidates = Vec::new();
        for (model, comparison) in models.iter().zip(&*comparisons) {
            candidates.push(Candidate {
                // Only tensor data counts, so that the few metadata keys that calibration adds do not make a file
                // larger.
                bytes: model.tensor_bytes(),
                divergences: comparison.texts.iter().map(|text| text.figures.kld_mean).collect(),
                is_usable: !self.fails_on_token_ids(&comparison.differences),
            });
        }
        for (index, comparison) in comparisons.iter_mut().enumerate() {
            match dominance(&candidates, index) {
                Dominance::DominatedBy(other) => comparison.beaten_by = Some(models[other].path.clone()),
                Dominance::TiedWith(other) => comparison.tied_with = Some(models[other].path.clone()),
                Dominance::NotDominated => {}
            }
        }
    }
}
