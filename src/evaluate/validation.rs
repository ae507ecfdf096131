//! Runs a validation, which compares quantized models with their original, the base model, and builds the [`Report`].
//!
//! It scores all models on the same texts and conversations, compares their tokenizers with the base's, and may also
//! compare their replies and time them. `validate`, `perplexity` and a quantization job with validation all go through it.

use super::advice::Choice;
use super::dominance::{Candidate, Dominance, dominance};
use super::options::Options;
use super::replies::{self, Prompt, ReplySettings};
use super::report::{Comparison, ModelInfo, Report, TextComparison, TextInfo};
use super::scorer::Scorer;
use super::statistics::{Figures, TextScores};
use super::tokenizers::{self, Difference};
use super::{built_in, speed, verdict};
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Refusal, Result};
use crate::common::progress::{Progress, Unit};
use crate::common::setting::Setting;
use crate::common::text;
use crate::dataset::{Dataset, Encoder, Example, Input, Limits, Portion, Sequence};
use crate::engine::{Model, RunSettings};
use crate::source::Source;
use crate::sys::mapped;

/// A base model with fewer bits per weight than this is itself quantized.
const UNQUANTIZED_BITS: f64 = 16.0;
/// A model's own chat template is tried on this many conversations of each file.
const CONVERSATIONS_FOR_TEMPLATE: usize = 16;

/// A validation whose texts have been read and tokenized, and which is ready to run. Creating one finds everything that
/// can be wrong with the texts and the base model, so a long job can do that before it starts.
pub(crate) struct Validation<'a> {
    options: &'a Options,
    /// The base model's tokenizer and templates, whose token ids are fed to every model.
    encoder: Encoder,
    /// The texts and files of conversations. Those that count in the overall figures come first.
    datasets: Vec<Dataset>,
    /// What the report says of each of `datasets`.
    infos: Vec<TextInfo>,
    /// The prompts whose replies are compared, if that was asked for.
    prompts: Vec<Prompt>,
    /// The most tokens in a conversation.
    run_context: usize,
}

/// The scores of one model on each dataset.
type ModelScores = Vec<TextScores>;

/// Refuses records that have no token to score, and tells of those of which only a part can be scored.
fn check_records(input: &Input, dataset: &Dataset, progress: &dyn Progress) -> Result<()> {
    let count =
        |is_counted: fn(&Example) -> bool| dataset.examples.iter().filter(|example| is_counted(example)).count();
    let (context, name) = (dataset.context, &dataset.name);
    let cut = dataset.cut_count();
    let unscored = count(|example| example.scored_len() == 0);
    let lacking_calls = count(|example| example.lacks_call);
    if unscored == dataset.examples.len() {
        if cut > 0 {
            let problem = format!("no reply starts within a context of {context} tokens; raise that with ");
            return Err(input.refused(Refusal::TextTooShort, diagnostic![problem, Setting::Context]));
        } else if lacking_calls > 0 {
            return Err(input.error("its replies are tool calls, which the model's chat template leaves out"));
        }
        return Err(input.error("it has nothing to score: no reply by the assistant, and no text"));
    }
    if cut > 0 {
        let records = text::count(cut, "record");
        let cause = format!("{name}: {records} did not fit in {context} tokens, and got cut; ");
        progress.advise(&diagnostic![cause, Setting::Context, " sets that length"]);
    }
    for (records, remark) in [
        (unscored, "no reply to score"),
        (
            lacking_calls,
            "a tool call that the chat template leaves out; such a reply is not scored",
        ),
        (
            count(|example| example.lacks_thought),
            "a thought that the chat template leaves out; only the answer is scored",
        ),
    ] {
        if records > 0 {
            progress.note(&format!("{name}: {} had {remark}", text::count(records, "record")));
        }
    }
    Ok(())
}

impl<'a> Validation<'a> {
    /// Checks the options, and reads and tokenizes the texts. It needs only the headers of `base`, and not its weights.
    /// Of a text that is also `calibrated_on`, only the part that calibration holds back is used.
    pub fn new(
        base: &Source,
        options: &'a Options,
        calibrated_on: Option<&Input>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        // Every comparison with NaN is false, so such a threshold would let every model pass.
        if options.max_kld.is_some_and(f64::is_nan) || options.max_ppl_ratio.is_some_and(f64::is_nan) {
            return Err(Error::Request("a gate must be a number".into()));
        }
        if options.min_cosine.is_some() || options.min_agreement.is_some() {
            let message = diagnostic![
                "it is judged as a language model, so ",
                Setting::MinCosine,
                " and ",
                Setting::MinAgreement,
                " do not apply"
            ];
            return Err(Error::refused(Refusal::InvalidOptions, &base.path, message));
        }
        // This fails early if ggmill cannot run the base model.
        let hyperparameters = Model::without_layers(base)?.hyperparameters;
        let limits = Limits {
            chunk_len: options.context,
            record_len: hyperparameters.context_for(options.run_context),
            max_examples: options.chunks,
            prompts: options.replies,
        };
        let mut validation = Self {
            options,
            encoder: Encoder::new(base, options.parse_special)?,
            datasets: Vec::new(),
            infos: Vec::new(),
            prompts: Vec::new(),
            run_context: limits.record_len,
        };
        for mut input in options.inputs() {
            if calibrated_on.is_some_and(|other| other.is_same_data(&input)) {
                input.portion = Portion::HeldBack;
                progress.note(&format!(
                    "{} is both calibrated and judged on, so a fifth of it is held back from calibration for judging",
                    input.name
                ));
            }
            validation.add(&input, limits, progress)?;
            if calibrated_on.is_some_and(|other| other.is_pipe() || input.is_pipe()) {
                progress.note(
                    "a pipe cannot be compared with other data, so nothing is held back from calibration for judging",
                );
            }
        }
        if validation.datasets.is_empty() {
            match validation.add(&built_in::text(), limits, progress) {
                // A context that the text cannot fill twice is meant for the estimate of memory, and not for the chunks.
                Err(Error::Refused {
                    reason: Refusal::TextTooShort,
                    ..
                }) if options.speed => {
                    let chunk_len = Options::default().context;
                    validation.add(&built_in::text(), Limits { chunk_len, ..limits }, progress)?;
                }
                result => result?,
            }
            let whole_conversations = Limits {
                record_len: hyperparameters.context_for(None),
                ..limits
            };
            if let Some(dataset) = built_in::conversations(&validation.encoder, whole_conversations) {
                validation.infos.push(TextInfo {
                    counts_overall: false,
                    ..TextInfo::new(&dataset)
                });
                validation.datasets.push(dataset);
            }
        }
        if options.replies > 0 {
            validation.choose_prompts(base, limits, progress)?;
        }
        Ok(validation)
    }

    /// Drops the built-in conversations, which tell nothing of a model that is compared with no other.
    pub(super) fn keep_only_overall_texts(&mut self) {
        self.infos.retain(|info| info.counts_overall);
        self.datasets.truncate(self.infos.len());
    }

    /// Reads `input`, as a text that counts in the overall figures.
    fn add(&mut self, input: &Input, limits: Limits, progress: &dyn Progress) -> Result<()> {
        let dataset = Dataset::read(input, &self.encoder, limits)?;
        check_records(input, &dataset, progress)?;
        self.infos.push(TextInfo {
            held_back: input.portion == Portion::HeldBack,
            ..TextInfo::new(&dataset)
        });
        self.datasets.push(dataset);
        Ok(())
    }

    /// Returns the datasets that count in the overall figures.
    fn overall_datasets(&self) -> &[Dataset] {
        &self.datasets[..self.infos.iter().filter(|info| info.counts_overall).count()]
    }

    /// Returns the sequences that count in the overall figures, and that have a token to score. They come from the first
    /// `max_examples` chunks or records of each text.
    pub fn scored_sequences(&self, max_examples: usize) -> Vec<&Sequence> {
        let mut sequences = Vec::new();
        for dataset in self.overall_datasets() {
            for example in dataset.examples.iter().take(max_examples) {
                sequences.extend(example.sequences.iter().filter(|sequence| !sequence.scored.is_empty()));
            }
        }
        sequences
    }

    /// Takes the prompts for comparing replies evenly from the user's conversations, or else from the built-in ones.
    fn choose_prompts(&mut self, base: &Source, limits: Limits, progress: &dyn Progress) -> Result<()> {
        let wanted = self.options.replies;
        let built_in_prompts;
        let mut conversations = Vec::new();
        let mut files: Vec<&Dataset> = self.overall_datasets().iter().collect();
        files.retain(|dataset| !dataset.conversations.is_empty());
        // The smallest files go first, so that the others can make up for what those lack.
        files.sort_by_key(|dataset| dataset.conversations.len());
        for (index, dataset) in files.iter().enumerate() {
            let share = (wanted - conversations.len()).div_ceil(files.len() - index);
            conversations.extend(dataset.some_conversations(share));
        }
        if files.is_empty() {
            built_in_prompts = built_in::prompts(&self.encoder, limits)?;
            conversations.extend(built_in_prompts.conversations.iter().take(wanted));
        }
        let mut prompts = Vec::new();
        for conversation in conversations {
            let prompt = Prompt::new(&self.encoder, conversation, base)?;
            if prompt.len() < self.run_context {
                prompts.push(prompt);
            }
        }
        if prompts.is_empty() {
            let problem = format!(
                "no prompt fits in a context of {} tokens; raise that with ",
                self.run_context
            );
            return Err(Error::invalid_options(diagnostic![problem, Setting::Context]));
        }
        if prompts.len() < wanted {
            let count = text::count(prompts.len(), "prompt");
            progress.note(&format!(
                "replies are compared for {count}, since there are no more that fit the context"
            ));
        }
        self.prompts = prompts;
        Ok(())
    }

    /// Compares each of `models` with `base`, which must be the model that was given to [`Self::new`], with its weights.
    pub fn run(&self, base: &Source, models: &[&Source], progress: &dyn Progress) -> Result<Report> {
        let scores = self.score(base, models, progress)?;
        let overall_count = self.overall_datasets().len();
        let overall: Vec<TextScores> = scores
            .iter()
            .map(|texts| TextScores::join(&texts[..overall_count]))
            .collect();

        let mut comparisons = Vec::new();
        for (index, model) in models.iter().enumerate() {
            let differences = self.tokenizer_differences(base, model);
            let texts = self.compare_on_each_text(&scores[index + 1], &scores[0], &differences);
            comparisons.push(self.compare(model, differences, texts, &overall[index + 1], &overall[0]));
        }
        self.mark_dominated(models, &scores[1..], &mut comparisons);
        let mut report = Report::new(ModelInfo::new(base, overall[0].perplexity()), comparisons, &self.infos);
        report.perplexity_by_token = overall[0].perplexity_by_token();

        if !self.prompts.is_empty() && !models.is_empty() {
            self.compare_replies(base, models, &mut report, progress)?;
        }
        if self.options.speed {
            self.measure_speeds(base, models, &mut report, progress)?;
        }
        // The weights are mapped, so the results mean nothing if a file was changed while they were computed.
        for source in [&[base], models].concat() {
            mapped::check_unchanged(&source.files)?;
        }
        if !models.is_empty() {
            let bytes: Vec<u64> = models.iter().map(|model| model.tensor_bytes()).collect();
            let has_gate = self.options.max_kld.is_some() || self.options.max_ppl_ratio.is_some();
            let choice = Choice::new(&report.models, &overall[1..], &bytes, has_gate);
            report.advice = Some(choice.advice(&|path| report.public_name(path)));
        }
        Ok(report)
    }

    /// Loads all models and runs them over all texts. Returns the scores of the base, followed by those of each model.
    fn score(&self, base: &Source, models: &[&Source], progress: &dyn Progress) -> Result<Vec<ModelScores>> {
        let mut loaded = Vec::new();
        for source in [&[base], models].concat() {
            let mut model = Model::load(source)?;
            model.hyperparameters.cache_types = self.options.cache_types;
            loaded.push(model);
        }
        for model in models {
            tokenizers::check_same_vocabulary(base, model)?;
        }

        let sequences = self.datasets.iter().flat_map(Dataset::sequences);
        let longest = sequences.map(|sequence| sequence.tokens.len()).fold(1, usize::max);
        let trained_context = loaded[0].hyperparameters.context;
        if longest > trained_context {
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

        let mut scores: Vec<ModelScores> = loaded.iter().map(|_| Vec::new()).collect();
        let mut scorer = Scorer::new(loaded, longest)?;
        let example_count: usize = self.datasets.iter().map(|dataset| dataset.examples.len()).sum();
        progress.begin("Scoring", example_count as u64, Unit::Steps);
        for dataset in &self.datasets {
            for (model_scores, on_this_text) in scores.iter_mut().zip(scorer.score(&dataset.examples, progress)?) {
                model_scores.push(on_this_text);
            }
        }
        progress.end();
        Ok(scores)
    }

    /// Lists how `model` handles the user's texts and conversations differently from `base`.
    pub fn tokenizer_differences(&self, base: &Source, model: &Source) -> Vec<Difference> {
        let mut texts = Vec::new();
        let mut conversations = Vec::new();
        for dataset in self.overall_datasets() {
            texts.push(dataset.plain_text.as_str());
            conversations.extend(dataset.some_conversations(CONVERSATIONS_FOR_TEMPLATE));
        }
        tokenizers::differences(base, &self.encoder.tokenizer, model, &texts, &conversations)
    }

    /// Returns the figures of one model on each text by itself.
    fn compare_on_each_text(
        &self,
        scores: &ModelScores,
        base_scores: &ModelScores,
        differences: &[Difference],
    ) -> Vec<TextComparison> {
        let mut texts = Vec::new();
        for (index, info) in self.infos.iter().enumerate() {
            let figures = Figures::new(&scores[index], &base_scores[index]);
            texts.push(TextComparison {
                name: info.name.clone(),
                tokens: info.tokens,
                counts_overall: info.counts_overall,
                perplexity: scores[index].perplexity(),
                verdict: verdict::verdict(&figures, differences, self.options).short,
                figures,
            });
        }
        texts
    }

    /// Builds the comparison of one model with the base, from the scores of both on all texts that count overall.
    fn compare(
        &self,
        model: &Source,
        differences: Vec<Difference>,
        texts: Vec<TextComparison>,
        scores: &TextScores,
        base_scores: &TextScores,
    ) -> Comparison {
        let figures = Figures::new(scores, base_scores);
        let perplexity = scores.perplexity();
        let verdict = verdict::verdict(&figures, &differences, self.options);
        let failures = verdict::failures(&texts[..self.overall_datasets().len()], &differences, self.options);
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
            replies: None,
            conclusion: format!("{} {}.", model.path.display(), verdict.predicate),
        }
    }

    /// Sets `beaten_by` or `tied_with` in the comparison of each model for which another is no larger and no worse.
    fn mark_dominated(&self, models: &[&Source], scores: &[ModelScores], comparisons: &mut [Comparison]) {
        let mut candidates = Vec::new();
        for (index, model) in models.iter().enumerate() {
            candidates.push(Candidate {
                bytes: model.tensor_bytes(),
                texts: &scores[index],
                is_usable: !verdict::fails_on_token_ids(&comparisons[index].differences, self.options),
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

    /// Adds to `report` how each model's greedy replies compare with the base's.
    fn compare_replies(
        &self,
        base: &Source,
        models: &[&Source],
        report: &mut Report,
        progress: &dyn Progress,
    ) -> Result<()> {
        let settings = ReplySettings {
            max_tokens: self.options.max_reply_tokens.max(1),
            context: self.run_context,
            cache_types: self.options.cache_types,
        };
        let results = replies::compare(base, models, &self.prompts, settings, progress)?;
        for (comparison, replies) in report.models.iter_mut().zip(results) {
            comparison.replies = Some(replies);
        }
        Ok(())
    }

    /// Adds to `report` the speed and the memory of the base and of each model.
    fn measure_speeds(
        &self,
        base: &Source,
        models: &[&Source],
        report: &mut Report,
        progress: &dyn Progress,
    ) -> Result<()> {
        let run_settings = RunSettings {
            context: self.options.run_context,
            cache_types: self.options.cache_types,
        };
        progress.begin("Timing", models.len() as u64 + 1, Unit::Steps);
        report.base.speed = Some(speed::measure(base, run_settings)?);
        progress.step(1)?;
        for (comparison, model) in report.models.iter_mut().zip(models) {
            comparison.model.speed = Some(speed::measure(model, run_settings)?);
            progress.step(1)?;
        }
        progress.end();
        Ok(())
    }
}
