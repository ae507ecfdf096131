//! Compiles a grammar with llguidance, and finds the tokens that it allows at each step.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{CancellationHandle, ParserFactory, TokenParser};

use crate::chat;
use crate::common::text;
use crate::engine::BANNED;
use crate::tokenizer::{Token, Tokenizer};

/// The lexer's states and the parser's items pile up as a reply goes on, and this bounds them for each slot.
const MAX_BYTES: usize = 64 << 20;
/// The memory of an Earley item, in a list that grows by doubling.
const ITEM_BYTES: usize = 16;
/// About the memory of the compiled rules, for each byte of their source.
const RULE_BYTES: usize = 48;

/// An ambiguous grammar can take minutes for one mask, which the library's limits do not prevent.
const MAX_MASK_TIME: Duration = Duration::from_secs(5);

/// Lets the thread that waits for a mask stop the one that computes it.
#[derive(Default)]
pub(super) struct MaskTimer(Mutex<Option<(Instant, CancellationHandle)>>);

impl MaskTimer {
    fn running(&self) -> MutexGuard<'_, Option<(Instant, CancellationHandle)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn cancel_if_overdue(&self) {
        if let Some((_, handle)) = self.running().take_if(|(start, _)| start.elapsed() > MAX_MASK_TIME) {
            handle.cancel();
        }
    }

    pub fn cancel(&self) {
        if let Some((_, handle)) = self.running().take() {
            handle.cancel();
        }
    }
}

/// Compiles grammars for one vocabulary.
pub(super) struct Compiler {
    factory: ParserFactory,
    /// The library knows only the first.
    ends: Vec<Token>,
}

/// A place in a grammar, with the tokens that may come next.
pub(super) struct Matcher {
    parser: TokenParser,
    ends: Vec<Token>,
    mask: SimpleVob,
    /// How long the mask took to compute.
    pub mask_time: Duration,
    /// The memory of the rules and the items, which the lexer's own count leaves out.
    parser_bytes: usize,
}

/// The library's own clones share one lexer, which would grow with every choice and make them wait for each other.
impl Clone for Matcher {
    fn clone(&self) -> Self {
        Self {
            parser: self.parser.deep_clone(),
            ends: self.ends.clone(),
            mask: self.mask.clone(),
            ..*self
        }
    }
}

/// The library's messages may go on to quote the grammar.
fn first_line(error: impl std::fmt::Display) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}

impl Compiler {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, String> {
        let vocabulary = &tokenizer.vocabulary;
        let end = *vocabulary.ends.first().ok_or("the model has no end token")?;
        let bytes = |token: Token| {
            let piece = chat::piece_of_reply(tokenizer, token);
            let is_text = piece
                .first()
                .is_some_and(|&first| first != TokTrie::SPECIAL_TOKEN_MARKER);
            if is_text && !vocabulary.ends_generation(token) {
                piece
            } else {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat()
            }
        };
        let count = vocabulary.len() as Token;
        let pieces: Vec<_> = (0..count).map(bytes).collect();
        let trie = TokTrie::from(&TokRxInfo::new(count, end), &pieces);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(first_line)?;
        factory.quiet();
        // The library's limits on one step would end a reply midway under a schema that is within ours.
        let limits = factory.limits_mut();
        limits.max_items_in_row = 100_000;
        limits.step_max_items = 2_000_000;
        limits.step_lexer_fuel = 4_000_000;
        limits.verbose_errors = false;
        let ends = vocabulary.ends.clone();
        Ok(Self { factory, ends })
    }

    pub fn compile(&self, lark: String, timer: &MaskTimer) -> Result<Matcher, String> {
        let parser_bytes = RULE_BYTES * lark.len();
        let mut parser = self
            .factory
            .create_parser(TopLevelGrammar::from_lark(lark))
            .map_err(first_line)?;
        parser.start_without_prompt();
        let mut matcher = Matcher {
            parser,
            ends: self.ends.clone(),
            mask: SimpleVob::new(),
            mask_time: Duration::ZERO,
            parser_bytes,
        };
        // A grammar that nothing fits shows here, while the request can still be refused.
        matcher.timed(timer, Matcher::compute_mask)?;
        Ok(matcher)
    }
}

impl Matcher {
    pub fn bytes(&self) -> usize {
        self.parser_bytes + self.parser.parser.lexer_stats().num_bytes
    }

    fn timed(&mut self, timer: &MaskTimer, work: impl FnOnce(&mut Self) -> Result<(), String>) -> Result<(), String> {
        let start = Instant::now();
        *timer.running() = Some((start, self.parser.enable_cancellation()));
        let result = work(self);
        self.mask_time = start.elapsed();
        if timer.running().take().is_none() {
            return Err(format!("one token takes over {} s to check", MAX_MASK_TIME.as_secs()));
        }
        result
    }

    fn compute_mask(&mut self) -> Result<(), String> {
        self.mask = if self.parser.stopped() {
            self.parser.token_env.tok_trie().eos_token_set()
        } else {
            self.parser.compute_mask().map_err(first_line)?
        };
        if self.mask.is_allowed(self.ends[0]) {
            for &end in &self.ends {
                self.mask.allow_token(end);
            }
        }
        if self.bytes() > MAX_BYTES {
            return Err(format!("it needs over {} of memory", text::size(MAX_BYTES as u64)));
        }
        Ok(())
    }

    fn consume(&mut self, token: Token) -> Result<(), String> {
        let items_before = self.parser.parser_stats().all_items;
        self.parser.consume_token(token).map_err(first_line)?;
        self.parser.check_stop().map_err(first_line)?;
        self.parser_bytes += ITEM_BYTES * (self.parser.parser_stats().all_items - items_before);
        Ok(())
    }

    /// Moves past `token`, and computes the next mask.
    pub fn advance(&mut self, token: Token, timer: &MaskTimer) -> Result<(), String> {
        let advanced = self.timed(timer, |matcher| {
            matcher.consume(token).and_then(|()| matcher.compute_mask())
        });
        advanced.map_err(|problem| format!("the schema cannot be followed: {problem}"))
    }

    /// Bans each token that cannot come next.
    pub fn restrict(&self, logits: &mut [f32]) {
        for (logit, token) in logits.iter_mut().zip(0..) {
            if !self.mask.is_allowed(token) {
                *logit = BANNED;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::chat::ChatTemplate;
    use crate::chat::calls::{Syntax, Tool};
    use crate::chat::grammar::{Calls, Demand};
    use crate::tokenizer::Controls;
    use crate::tokenizer::tests::with_scheme;

    /// Whether each of `replies` could be written to its end, after `prompt`.
    fn allows<const N: usize>(demand: &Demand, prompt: &str, replies: [&str; N]) -> [bool; N] {
        let tokenizer = Tokenizer::new(&with_scheme("gpt-2")).unwrap();
        let template = ChatTemplate::new("<think>").unwrap();
        let prompt = tokenizer.encode(prompt, Controls::AsTokens);
        let grammar = demand.grammar(&tokenizer, Some(&template), &prompt).unwrap();
        let timer = MaskTimer::default();
        let matcher = Compiler::new(&tokenizer).unwrap().compile(grammar, &timer).unwrap();
        replies.map(|reply| {
            let mut matcher = matcher.clone();
            let end = matcher.ends[0];
            let mut tokens = tokenizer.encode(reply, Controls::AsText).into_iter().chain([end]);
            tokens.all(|token| {
                let mut logits = vec![0.0; tokenizer.vocabulary.len()];
                matcher.restrict(&mut logits);
                logits[token as usize] == 0.0 && (token == end || matcher.advance(token, &timer).is_ok())
            })
        })
    }

    fn calling(syntax: Syntax, is_required: bool, may_be_several: bool) -> Demand {
        let parameters = json!({
            "type": "object",
            "properties": {"city": {"type": "string"}, "n": {"$ref": "#/$defs/n"}, "unit": {"enum": ["C", "F"]}},
            "required": ["n"],
            "additionalProperties": false,
            "$defs": {"n": {"type": "integer", "maximum": 9}},
        });
        let calls = Calls {
            syntax,
            tools: vec![Tool {
                name: "f".into(),
                parameters,
            }],
            is_required,
            may_be_several,
        };
        Demand {
            schema: None,
            calls: Some(calls),
        }
    }

    #[test]
    fn a_call_must_fit_its_tool_in_each_syntax() {
        for (syntax, call) in [
            (
                Syntax::Json,
                "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"city\": \"Oslo\", \"n\": 2}}\n</tool_call>",
            ),
            (
                Syntax::Tagged,
                "<tool_call>\n<function=f>\n<parameter=city>\nOslo\n</parameter>\n<parameter=n>\n2\n</parameter>\n<parameter=unit>\nC\n</parameter>\n</function>\n</tool_call>",
            ),
            (
                Syntax::Llama3,
                r#"{"name": "f", "parameters": {"city": "Oslo", "n": 2}}"#,
            ),
            (
                Syntax::Gemma4,
                r#"<|tool_call>call:f{city:<|"|>Oslo<|"|>,n:2,unit:<|"|>C<|"|>}<tool_call|>"#,
            ),
        ] {
            let [too_large, misnamed] = [call.replace('2', "12"), call.replace("city", "town")];
            let [twice, after_thought] = [format!("{call}\n{call}"), format!("<think>hm</think>\n\n{call}")];
            let replies = [call, &after_thought, &twice, &too_large, &misnamed, "No."];
            let has_markers = syntax != Syntax::Llama3;
            assert_eq!(
                allows(&calling(syntax, true, true), "", replies),
                [true, true, has_markers, false, false, false],
                "{syntax:?}"
            );
            assert_eq!(
                allows(&calling(syntax, false, false), "", replies),
                [true, true, false, false, false, true],
                "{syntax:?}"
            );
        }
    }

    #[test]
    fn a_schema_holds_from_the_end_of_the_thought() {
        let demand = Demand {
            schema: Some(json!({"type": "array"})),
            calls: None,
        };
        let replies = ["[1]", "<think>a</think>\n\n[1]", "a\n</think>\n\n[\n  1\n]", "[1] and"];
        assert_eq!(allows(&demand, "hi", replies), [true, true, false, false]);
        assert_eq!(allows(&demand, "<think>\n", replies), [false, true, true, false]);
        assert_eq!(
            allows(&demand, "<think></think>\n", replies),
            [true, false, false, false]
        );
    }
}
