//! One validation: from texts and models to a report with a verdict on each.

use super::Score;
use super::options::Options;
use super::report::{Comparison, Failure, ModelInfo, Report, TextComparison};
use super::scoring::Scorer;
use super::standing::{self, Candidate, Standing};
use super::statistics::{Figures, perplexity};
use super::texts::Text;
use super::tokenizers::{self, Difference};
use crate::common::error::{Error, InFile, Result};
use crate::common::progress::{Progress, Unit};
use crate::engine::Model;
use crate::source::Source;
use crate::sys::mapped;
use crate::tokenizer::{Token, Tokenizer};

/// A validation that is ready to run. Making one finds all that can be wrong with the texts and the base, so that a long
/// job can do that before it starts.
pub(crate) struct Validation<'a> {
    options: &'a Options,
    /// The base's tokenizer, whose ids every model is given.
    tokenizer: Tokenizer,
    texts: Vec<Text>,
    /// The chunks of each text.
    chunks: Vec<Vec<Vec<Token>>>,
}

/// The mean KL divergence in a few words, and in more. The bands are a rule of thumb.
fn band(kld_mean: f64) -> (&'static str, &'static str) {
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
    pub fn new(base: &Source, options: &'a Options) -> Result<Self> {
        // A comparison with NaN is false, so such a gate would let every model pass.
        if [options.max_kld, options.max_ppl_ratio]
            .iter()
            .flatten()
            .any(|limit| limit.is_nan())
        {
            return Err(Error::Request("a gate must be a number".into()));
        }
        let mut texts = Text::read_all(options.text.as_deref(), &options.files)?;
        if texts.is_empty() {
            texts.push(Text::built_in());
        }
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

    fn chunk_count(&self) -> usize {
        self.chunks.iter().map(Vec::len).sum()
    }

    /// Returns the scores by text, then by model with the base first, then by token.
    fn score(&self, base: &Source, models: &[&Source], progress: &dyn Progress) -> Result<Vec<Vec<Vec<Score>>>> {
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
        let base_bits = base.bits_per_weight();
        if base_bits < 16.0 && !models.is_empty() && models.iter().all(|model| model.bits_per_weight() > base_bits) {
            progress.note("the base has fewer bits than what is compared with it; it is meant to be the original");
        }

        let mut scorer = Scorer::new(loaded, self.options.context)?;
        let mut scores = Vec::new();
        progress.begin("Scoring", self.chunk_count() as u64, Unit::Steps);
        for chunks in &self.chunks {
            scores.push(scorer.score(chunks, progress)?);
        }
        progress.end();
        for source in sources {
            mapped::check_unchanged(&source.files)?;
        }
        Ok(scores)
    }

    /// Whether the model is to be judged by its token ids, whatever its predictions are.
    fn is_mismatched(&self, differences: &[Difference]) -> bool {
        !self.options.allow_tokenizer_mismatch && differences.iter().any(|difference| difference.changes_ids)
    }

    /// The verdict in a few words, and as the end of a sentence that begins with the model's name.
    fn verdict(&self, figures: &Figures, differences: &[Difference]) -> (String, String) {
        let (short, long) = band(figures.kld_mean.value);
        if differences.is_empty() {
            return (short.into(), format!("is {long}"));
        }
        let mut parts: Vec<String> = differences.iter().map(|found| found.part.to_string()).collect();
        parts.dedup();
        let parts = parts.join(" and ");
        let details: Vec<&str> = differences.iter().map(|found| &*found.detail).collect();
        let details = details.join("; ");
        if self.is_mismatched(differences) {
            let long = format!("will not behave like the base, since it has another {parts}: {details}");
            return (format!("mismatched: another {parts}"), long);
        }
        let short = if figures.kld_mean.value == 0.0 {
            "the same"
        } else {
            short
        };
        (
            format!("{short} in its weights, but another {parts}"),
            format!("is {short} in its weights, but has another {parts}: {details}"),
        )
    }

    /// A gate must hold on each text.
    fn failures(&self, texts: &[TextComparison], differences: &[Difference]) -> Vec<Failure> {
        let mut failures = Vec::new();
        if self.is_mismatched(differences) {
            for difference in differences.iter().filter(|difference| difference.changes_ids) {
                failures.push(Failure::TokenIds { part: difference.part });
            }
        }
        for TextComparison { name, figures, .. } in texts {
            let text = (texts.len() > 1).then(|| name.clone());
            let value = figures.kld_mean.value;
            if let Some(limit) = self.options.max_kld
                && value > limit
            {
                let text = text.clone();
                failures.push(Failure::Kld { value, limit, text });
            }
            let value = figures.perplexity_ratio.value;
            if let Some(limit) = self.options.max_ppl_ratio
                && value > limit
            {
                failures.push(Failure::PerplexityRatio { value, limit, text });
            }
        }
        failures
    }

    /// `own` and `base` have the scores on each text.
    fn compare(&self, model: &Source, differences: Vec<Difference>, own: &[&[Score]], base: &[&[Score]]) -> Comparison {
        let mut texts = Vec::new();
        for ((text, own), base) in self.texts.iter().zip(own).zip(base) {
            let figures = Figures::new(own, base);
            texts.push(TextComparison {
                name: text.name.clone(),
                tokens: own.len(),
                perplexity: perplexity(own),
                verdict: self.verdict(&figures, &differences).0,
                figures,
            });
        }
        let (own, base) = (own.concat(), base.concat());
        let figures = Figures::new(&own, &base);
        let (verdict, conclusion) = self.verdict(&figures, &differences);
        let failures = self.failures(&texts, &differences);
        Comparison {
            model: ModelInfo::new(model, perplexity(&own)),
            perplexity: perplexity(&own),
            figures,
            verdict,
            passed: failures.is_empty(),
            beaten_by: None,
            tied_with: None,
            texts,
            differences,
            failures,
            conclusion: format!("{} {conclusion}.", model.path.display()),
        }
    }

    /// Says of each model whether another makes it not worth publishing.
    fn rank(&self, models: &[&Source], comparisons: &mut [Comparison]) {
        let mut candidates = Vec::new();
        for (model, comparison) in models.iter().zip(&*comparisons) {
            candidates.push(Candidate {
                // A few more keys, as calibration adds, do not make a file larger.
                bytes: model.tensor_bytes(),
                divergences: comparison.texts.iter().map(|text| text.figures.kld_mean).collect(),
                is_usable: !self.is_mismatched(&comparison.differences),
            });
        }
        for (index, comparison) in comparisons.iter_mut().enumerate() {
            match standing::standing(&candidates, index) {
                Standing::BeatenBy(other) => comparison.beaten_by = Some(models[other].path.clone()),
                Standing::TiedWith(other) => comparison.tied_with = Some(models[other].path.clone()),
                Standing::Unbeaten => {}
            }
        }
    }

    /// `base` is the model that this was made for, with its weights.
    pub fn run(&self, base: &Source, models: &[&Source], progress: &dyn Progress) -> Result<Report> {
        let scores = self.score(base, models, progress)?;
        let scores_of = |index: usize| -> Vec<&[Score]> { scores.iter().map(|text| &text[index][..]).collect() };
        let texts: Vec<&str> = self.texts.iter().map(|text| &*text.contents).collect();

        let mut comparisons = Vec::new();
        for (index, model) in models.iter().enumerate() {
            let differences = tokenizers::differences(base, &self.tokenizer, model, &texts);
            comparisons.push(self.compare(model, differences, &scores_of(1 + index), &scores_of(0)));
        }
        self.rank(models, &mut comparisons);

        let base_scores = scores_of(0).concat();
        Ok(Report {
            base: ModelInfo::new(base, perplexity(&base_scores)),
            perplexity: perplexity(&base_scores),
            models: comparisons,
            tokens: base_scores.len(),
            chunks: self.chunk_count(),
            context: self.options.context,
            text_names: self.texts.iter().map(|text| text.name.clone()).collect(),
        })
    }
}
