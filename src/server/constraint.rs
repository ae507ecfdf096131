//! Holds a reply to a grammar while it is sampled. Grammars are compiled, and their masks computed, on threads of their
//! own, so a costly one slows only its own reply.

use std::io;
use std::pin::pin;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::Service;
use super::json_limits::bytes_in_memory;
use super::matcher::{Compiler, MaskTimer, Matcher};
use super::refusal::Refusal;
use super::workers::{Ticket, Workers};
use crate::chat::ChatTemplate;
use crate::chat::grammar::Demand;
use crate::chat::schema_limits::SchemaLimits;
use crate::engine::decoder::Constraint;
use crate::sys::cpu::usable_cpus;
use crate::tokenizer::Token;

/// Schemas of up to this many values, written out, compile within milliseconds.
const LIGHT_SCHEMA_SIZE: usize = 500;
/// A mask counts as heavy if the one before it took more microseconds than this.
const LIGHT_MASK_MICROSECONDS: usize = 5000;
const MAX_MASK_THREADS: usize = 8;

/// A grammar whose schemas are within the limits, and which is yet to be compiled.
pub(super) struct GrammarRequest {
    /// The field to blame if it cannot be.
    field: &'static str,
    demand: Demand,
    size: usize,
    /// In a chat, these two tell whether a thought may come before the answer.
    template: Option<ChatTemplate>,
    prompt: Arc<[Token]>,
}

impl GrammarRequest {
    pub fn new(field: &'static str, demand: Demand) -> Result<Self, Refusal> {
        let mut limits = SchemaLimits::default();
        for schema in demand.schemas() {
            limits.check(schema).map_err(|problem| Refusal::field(field, problem))?;
        }
        Ok(Self {
            field,
            demand,
            size: limits.size,
            template: None,
            prompt: Arc::default(),
        })
    }

    /// Makes it the grammar of the reply to a chat's `prompt`.
    pub fn after(self, template: ChatTemplate, prompt: &Arc<[Token]>) -> Self {
        Self {
            template: Some(template),
            prompt: Arc::clone(prompt),
            ..self
        }
    }

    pub fn bytes(&self) -> usize {
        self.demand.schemas().map(bytes_in_memory).sum()
    }
}

pub(super) struct Grammars {
    /// It is made when it is first needed, since that takes a moment.
    compiler: OnceLock<Result<Compiler, String>>,
    compiling: Workers,
    masking: Arc<Workers>,
}

impl Grammars {
    pub fn start(slots: usize) -> io::Result<Self> {
        let mask_threads = slots.min(usable_cpus()).min(MAX_MASK_THREADS);
        Ok(Self {
            compiler: OnceLock::new(),
            compiling: Workers::start("compile", 1, LIGHT_SCHEMA_SIZE)?,
            masking: Arc::new(Workers::start("mask", mask_threads, LIGHT_MASK_MICROSECONDS)?),
        })
    }

    pub fn follower(&self, start: &Arc<Matcher>) -> GrammarMatcher {
        GrammarMatcher {
            workers: Arc::clone(&self.masking),
            state: Ok(Arc::clone(start)),
            pending: None,
            timer: CancelOnDrop::default(),
        }
    }
}

/// Stops the mask that is being computed when its client leaves.
#[derive(Default)]
struct CancelOnDrop(Arc<MaskTimer>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl Service {
    pub(super) async fn compile(self: &Arc<Self>, request: GrammarRequest) -> Result<Arc<Matcher>, Refusal> {
        let service = Arc::clone(self);
        let (field, cost) = (request.field, request.size);
        let timer = CancelOnDrop::default();
        let shared_timer = Arc::clone(&timer.0);
        let compile = move || {
            let tokenizer = &service.engine.tokenizer;
            let lark = request
                .demand
                .grammar(tokenizer, request.template.as_ref(), &request.prompt)?;
            drop(request);
            let compiler = service.grammars.compiler.get_or_init(|| Compiler::new(tokenizer));
            compiler
                .as_ref()
                .map_err(String::clone)?
                .compile(lark, &shared_timer)
                .map(Arc::new)
        };
        let task = move || compile().map_err(|problem| Refusal::field(field, problem));
        let mut compiling = pin!(self.grammars.compiling.run(cost, task));
        loop {
            match tokio::time::timeout(Duration::from_millis(500), &mut compiling).await {
                Ok(compiled) => return compiled,
                Err(_) => timer.0.cancel_if_overdue(),
            }
        }
    }
}

type State = Result<Arc<Matcher>, String>;

/// One reply's place in a grammar.
pub(super) struct GrammarMatcher {
    workers: Arc<Workers>,
    /// All choices of a request share this until their first token. It is not read while another is pending.
    state: State,
    pending: Option<(Receiver<State>, Ticket)>,
    timer: CancelOnDrop,
}

fn lost() -> State {
    Err("following the schema met a bug in ggmill".into())
}

impl GrammarMatcher {
    fn matcher(&mut self) -> Result<&Matcher, String> {
        if let Some((receiver, _ticket)) = self.pending.take() {
            self.state = receiver.recv().unwrap_or_else(|_| lost());
        }
        self.state.as_deref().map_err(String::clone)
    }
}

impl Constraint for GrammarMatcher {
    fn wait(&mut self, deadline: Instant) -> bool {
        let Some((receiver, _)) = &self.pending else {
            return true;
        };
        self.state = match receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(state) => state,
            Err(RecvTimeoutError::Timeout) => {
                self.timer.0.cancel_if_overdue();
                return false;
            }
            Err(RecvTimeoutError::Disconnected) => lost(),
        };
        self.pending = None;
        true
    }

    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), String> {
        self.matcher()?.restrict(logits);
        Ok(())
    }

    /// A token that the grammar refuses shows as an error of the next call.
    fn accept(&mut self, token: Token) -> Result<(), String> {
        let cost = self.matcher()?.mask_time.as_micros() as usize;
        let matcher = std::mem::replace(&mut self.state, lost())?;
        let (sender, receiver) = mpsc::channel();
        let timer = Arc::clone(&self.timer.0);
        let ticket = self.workers.spawn(cost, move || {
            let mut matcher = Arc::unwrap_or_clone(matcher);
            let _the_reply_may_have_ended = sender.send(matcher.advance(token, &timer).map(|()| Arc::new(matcher)));
        });
        self.pending = Some((receiver, ticket));
        Ok(())
    }
}
