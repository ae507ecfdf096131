//! Continuous batching: many replies share each forward pass, and each has a slot with a session.
//!
//! A reply does not depend on what runs beside it, or on what its slot held before.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::decoder::{DecodeOptions, DecodedToken, Decoder, Ending};
use super::session::UNSETTLED_TOKENS;
use super::{BATCH, Engine, Logprobs, Sampler, SequenceInput, Session};
use crate::common::diagnostic::diagnostic;
use crate::common::error::{Error, Result};
use crate::common::ranges;
use crate::common::setting::Setting;
use crate::ops::{DELTA_CHUNK, Rows};
use crate::sys::memory;
use crate::tokenizer::Token;

/// Prompts are cut at multiples of this, where a delta net cuts them anyway. Beside other replies, one such piece is read
/// in each pass.
const PIECE: usize = DELTA_CHUNK;
/// Rows of logits that are held at once for the odds of a prompt.
const SCORED_TOGETHER: usize = 64;
/// A pass waits this long for the masks of grammars. A reply whose mask takes longer sits the pass out.
const MASK_WAIT: Duration = Duration::from_millis(2);

pub(crate) enum Event {
    /// It has a slot.
    Started,
    /// For some more of the prompt's tokens, from its second on.
    Scored(Vec<Logprobs>),
    Decoded(DecodedToken),
    Ended(Summary),
    Failed(Error),
}

#[derive(Clone)]
pub(crate) struct Summary {
    pub ending: Ending,
    pub slot: usize,
    /// Tokens of the prompt that the slot already held.
    pub cached: usize,
    /// With any end token.
    pub written: usize,
    /// Until the first token.
    pub prefill: Duration,
    /// From then on.
    pub decode: Duration,
}

pub(crate) trait Listener: Send {
    fn tell(&self, event: Event);
    /// Nobody waits for the reply any more.
    fn is_gone(&self) -> bool;
    /// So much is unread that the reply should pause.
    fn is_behind(&self) -> bool;
}

pub(crate) struct Job {
    /// Not empty, and within a slot's context.
    pub prompt: Arc<[Token]>,
    pub sampler: Sampler,
    pub rules: DecodeOptions,
    pub may_use_cache: bool,
    /// A job sees nothing of what another tenant left in a slot.
    pub tenant: usize,
    /// Whether the prompt's own tokens get odds too, where the rules ask for any.
    pub scores_prompt: bool,
}

pub(crate) type Submission = (Job, Box<dyn Listener>);

/// A job in a slot.
struct Task {
    prompt: Arc<[Token]>,
    sampler: Sampler,
    writer: Decoder,
    /// The number of alternatives, if the prompt is scored.
    scoring: Option<usize>,
    listener: Box<dyn Listener>,
    /// Where a recurrent session is copied, for the next prompt to go on from.
    bookmark: Option<usize>,
    cached: usize,
    started: Instant,
    prefill: Option<Duration>,
    /// The token to feed next, once the prompt is read.
    last: Option<Token>,
}

struct Slot {
    id: usize,
    session: Session,
    /// Whose tokens the session holds.
    tenant: usize,
    task: Option<Task>,
    /// The pass in which it last read some of a prompt.
    last_read: u64,
}

impl Slot {
    /// How many tokens of the job's prompt it holds. This decides the choice of a slot, the counts and the timings,
    /// each of which would otherwise tell one tenant about another's prompt.
    fn shared_with(&self, job: &Job) -> usize {
        if self.tenant == job.tenant {
            self.session.shared_with(&job.prompt)
        } else {
            0
        }
    }

    fn start(&mut self, engine: &Engine, (job, listener): Submission) {
        let scoring = job.rules.alternatives.filter(|_| job.scores_prompt);
        let may_reuse = job.may_use_cache && scoring.is_none();
        let reusable = if may_reuse { self.shared_with(&job) } else { 0 };
        self.tenant = job.tenant;
        // Only at its bookmark does a recurrent session have the sums that a fresh one would have.
        let is_recurrent = self.session.is_recurrent();
        let short_of_all = self.session.len().saturating_sub(usize::from(is_recurrent));
        self.session.truncate(reusable.min(short_of_all));

        let settled = job.prompt.len().saturating_sub(UNSETTLED_TOKENS) / PIECE * PIECE;
        listener.tell(Event::Started);
        self.task = Some(Task {
            writer: Decoder::new(&engine.tokenizer, &job.prompt, job.rules),
            prompt: job.prompt,
            sampler: job.sampler,
            scoring,
            listener,
            bookmark: Some(settled).filter(|&settled| is_recurrent && settled > self.session.len()),
            cached: self.session.len(),
            started: Instant::now(),
            prefill: None,
            last: None,
        });
    }

    /// Whether it has a reply that can take part in the next pass. It waits until `deadline` for a grammar's mask.
    fn is_ready(&mut self, deadline: Instant) -> bool {
        let Some(task) = &mut self.task else { return false };
        !task.listener.is_behind() && task.writer.wait_for_mask(deadline)
    }

    /// Its tokens for the next pass. Those of a prompt are taken from `allowance`.
    fn next_tokens(&self, allowance: &mut usize) -> Vec<Token> {
        let Some(task) = &self.task else { return Vec::new() };
        if let Some(token) = task.last {
            return vec![token];
        }
        let start = self.session.len();
        let most = match (start + *allowance) / PIECE * PIECE {
            _ if start + *allowance >= task.prompt.len() => task.prompt.len(),
            at_a_cut => at_a_cut.max(start),
        };
        let end = task.bookmark.map_or(most, |bookmark| most.min(bookmark));
        *allowance -= end - start;
        task.prompt[start..end].to_vec()
    }

    /// For how many of the next `count` tokens it needs the result.
    fn wanted(&self, count: usize) -> usize {
        match &self.task {
            Some(task) if task.scoring.is_some() => count,
            Some(task) => usize::from(self.session.len() + count >= task.prompt.len()),
            None => 0,
        }
    }

    /// After a pass that took in some of the prompt. `states` are the wanted ones.
    fn note_reading(&mut self, engine: &Engine, states: &Rows) -> Result<()> {
        let Some(task) = &mut self.task else { return Ok(()) };
        if task.bookmark.take_if(|&mut at| at == self.session.len()).is_some() {
            self.session.set_bookmark();
        }
        let Some(alternatives) = task.scoring else {
            return Ok(());
        };
        let targets = &task.prompt[self.session.len() + 1 - states.count()..];
        for rows in ranges::cut(0..states.count().min(targets.len()), SCORED_TOGETHER) {
            let logits = engine.model.logits(&engine.pool, &states.select(rows.clone()));
            engine.check_finite(&logits)?;
            let odds = engine.pool.map(logits.rows().zip(&targets[rows]), |(logits, &target)| {
                Logprobs::of(logits, target, alternatives)
            });
            task.listener.tell(Event::Scored(odds));
        }
        Ok(())
    }

    fn write(&mut self, engine: &Engine, logits: &mut [f32]) -> Result<()> {
        let Some(task) = &mut self.task else { return Ok(()) };
        let prefill = *task.prefill.get_or_insert_with(|| task.started.elapsed());
        let mut ending = Some(Ending::Limit);
        if let Some(written) = task.writer.write(engine, &self.session, &mut task.sampler, logits)? {
            task.last = Some(written.token);
            ending.clone_from(&written.ending);
            task.listener.tell(Event::Decoded(written));
        }
        if let Some(ending) = ending {
            engine.check_files()?;
            task.listener.tell(Event::Ended(Summary {
                ending,
                slot: self.id,
                cached: task.cached,
                written: task.writer.tokens,
                prefill,
                decode: task.started.elapsed() - prefill,
            }));
            self.task = None;
        }
        Ok(())
    }

    fn fail(&mut self, error: Error) {
        if let Some(task) = self.task.take() {
            task.listener.tell(Event::Failed(error));
        }
    }
}

pub(crate) struct Scheduler<'a> {
    engine: &'a Engine,
    slots: Vec<Slot>,
    waiting: VecDeque<Submission>,
    passes: u64,
}

impl<'a> Scheduler<'a> {
    /// Refuses slots that would not all fit in memory when they are full.
    pub fn new(engine: &'a Engine, slots: usize, context: usize) -> Result<Self> {
        let what = diagnostic![
            format!("a context of {context} tokens in each of {slots} slots (set a smaller one with "),
            Setting::Context,
            ")"
        ];
        let bytes = Session::bytes_with_bookmark(&engine.model.hyperparameters, context);
        memory::check_free(what, bytes.saturating_mul(slots as u64))?;
        let slot = |id| {
            Ok(Slot {
                id,
                session: engine.session(Some(context))?,
                tenant: 0,
                task: None,
                last_read: 0,
            })
        };
        Ok(Self {
            engine,
            slots: (0..slots).map(slot).collect::<Result<_>>()?,
            waiting: VecDeque::new(),
            passes: 0,
        })
    }

    /// Works until no more jobs can come. `check_files` tells whether the model is still as it was loaded.
    pub fn run(mut self, jobs: &Receiver<Submission>, check_files: &dyn Fn() -> Result<()>) {
        loop {
            if self.waiting.is_empty() && self.slots.iter().all(|slot| slot.task.is_none()) {
                let Ok(job) = jobs.recv() else { return };
                self.waiting.push_back(job);
            }
            self.waiting.extend(jobs.try_iter());
            if let Err(error) = check_files() {
                self.fail_all(&error);
                continue;
            }
            // A bug must cost no more than the replies under way.
            if catch_unwind(AssertUnwindSafe(|| self.step())).is_err() {
                for slot in &mut self.slots {
                    slot.session.truncate(0);
                    slot.fail(Error::file(&self.engine.model.path, "running it met a bug in ggmill"));
                }
            }
        }
    }

    /// Forgets the cached tokens too, since they may have been computed from the changed weights.
    fn fail_all(&mut self, error: &Error) {
        let copy = || match error {
            Error::File { path, problem } => Error::file(path, problem),
            other => Error::Request(other.to_string()),
        };
        for slot in &mut self.slots {
            slot.session.truncate(0);
            slot.fail(copy());
        }
        for (_, listener) in self.waiting.drain(..) {
            listener.tell(Event::Failed(copy()));
        }
    }

    fn step(&mut self) {
        self.waiting.retain(|(_, listener)| !listener.is_gone());
        for slot in &mut self.slots {
            slot.task.take_if(|task| task.listener.is_gone());
        }
        self.admit();
        self.passes += 1;
        self.pass();
    }

    /// A job gets the idle slot that holds most of its prompt, if that is over a tenth; or else the one longest unused.
    fn admit(&mut self) {
        while let Some((job, listener)) = self.waiting.pop_front() {
            let fitness = |slot: &&mut Slot| {
                let shared = slot.shared_with(&job);
                let worth = if shared > job.prompt.len() / 10 { shared } else { 0 };
                (worth, std::cmp::Reverse((slot.last_read, slot.id)))
            };
            let idle = self.slots.iter_mut().filter(|slot| slot.task.is_none());
            match idle.max_by_key(fitness) {
                Some(slot) => slot.start(self.engine, (job, listener)),
                None => return self.waiting.push_front((job, listener)),
            }
        }
    }

    /// One token of each reply, and some tokens of the prompts, which take turns.
    fn pass(&mut self) {
        let Engine { model, pool, .. } = self.engine;
        self.slots.sort_by_key(|slot| slot.last_read);
        let mut tasks = self.slots.iter().filter_map(|slot| slot.task.as_ref());
        let is_any_writing = tasks.any(|task| task.last.is_some());
        let mut allowance = if is_any_writing { PIECE } else { BATCH };
        let mut members = Vec::new();
        let deadline = Instant::now() + MASK_WAIT;
        for slot in &mut self.slots {
            if !slot.is_ready(deadline) {
                continue;
            }
            let tokens = slot.next_tokens(&mut allowance);
            if !tokens.is_empty() {
                members.push((slot.wanted(tokens.len()), tokens, slot));
            }
        }
        if members.is_empty() {
            // Replies that are paused must not keep a core busy.
            std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
            return;
        }
        let sequences = members.iter_mut().map(|(wanted, tokens, slot)| SequenceInput {
            session: &mut slot.session,
            tokens,
            wanted: *wanted,
        });
        let states = model.forward_batch(pool, sequences.collect());

        let mut writers = Vec::new();
        let mut end = 0;
        for (wanted, _, slot) in members {
            end += wanted;
            if slot.task.as_ref().is_some_and(|task| task.last.is_none()) {
                slot.last_read = self.passes;
                let noted = slot.note_reading(self.engine, &states.select(end - wanted..end));
                noted.unwrap_or_else(|error| slot.fail(error));
            }
            if (slot.task.as_ref()).is_some_and(|task| slot.session.len() >= task.prompt.len()) {
                writers.push((slot, end - 1));
            }
        }
        let mut logits = model.logits(pool, &states.select(writers.iter().map(|&(_, row)| row)));
        pool.for_each(writers.into_iter().zip(logits.rows_mut()), |((slot, _), logits)| {
            slot.write(self.engine, logits).unwrap_or_else(|error| slot.fail(error))
        });
    }
}
