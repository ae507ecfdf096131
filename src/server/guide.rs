//! Holds a reply to a grammar while it is sampled, with llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::Service;
use super::refusal::Refusal;
use crate::chat;
use crate::engine::BANNED;
use crate::engine::writer::Guide;
use crate::tokenizer::{Token, Tokenizer};

/// Compiles grammars for one vocabulary.
pub(super) struct Grammars {
    factory: ParserFactory,
    /// The library knows only the first.
    ends: Vec<Token>,
}

#[derive(Clone)]
pub(super) struct Follower {
    matcher: Matcher,
    ends: Vec<Token>,
}

/// The library's messages go on to quote the grammar and its state.
fn first_line(error: impl std::fmt::Display) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}

impl Grammars {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, String> {
        let vocabulary = &tokenizer.vocabulary;
        let end = *vocabulary.ends.first().ok_or("the model has no end token")?;
        let bytes = |token: Token| {
            let piece = chat::piece_of_reply(tokenizer, token);
            let is_text = piece
                .first()
                .is_some_and(|&first| first != TokTrie::SPECIAL_TOKEN_MARKER);
            match is_text && !vocabulary.ends_generation(token) {
                true => piece,
                false => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat(),
            }
        };
        let count = vocabulary.len() as Token;
        let trie = TokTrie::from(&TokRxInfo::new(count, end), &Vec::from_iter((0..count).map(bytes)));
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(first_line)?;
        factory.quiet();
        let ends = vocabulary.ends.clone();
        Ok(Self { factory, ends })
    }

    pub fn compile(&self, lark: String) -> Result<Follower, String> {
        let parser = self.factory.create_parser(TopLevelGrammar::from_lark(lark));
        let mut matcher = Matcher::new(parser);
        // A grammar that nothing fits shows here, while the request can still be refused.
        matcher.compute_mask_or_eos().map_err(first_line)?;
        let ends = self.ends.clone();
        Ok(Follower { matcher, ends })
    }
}

impl Guide for Follower {
    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), String> {
        let mask = self.matcher.compute_mask_or_eos();
        let mut mask = mask.map_err(|error| format!("the schema cannot be followed: {}", first_line(error)))?;
        if mask.is_allowed(self.ends[0]) {
            self.ends.iter().for_each(|&end| mask.allow_token(end));
        }
        for (logit, token) in logits.iter_mut().zip(0..) {
            if !mask.is_allowed(token) {
                *logit = BANNED;
            }
        }
        Ok(())
    }

    fn accept(&mut self, token: Token) -> Result<(), String> {
        let accepted = self.matcher.consume_token(token);
        accepted.map_err(|error| format!("the schema cannot be followed: {}", first_line(error)))
    }
}

impl Service {
    /// `field` is the one to blame.
    pub(super) fn guide(&self, field: &str, grammar: Result<String, String>) -> Result<Follower, Refusal> {
        let grammars = self.grammars.get_or_init(|| Grammars::new(&self.engine.tokenizer));
        let follower = grammar.and_then(|lark| grammars.as_ref().map_err(String::clone)?.compile(lark));
        follower.map_err(|problem| Refusal::field(field, problem))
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
        let follower = Grammars::new(&tokenizer).unwrap().compile(grammar).unwrap();
        replies.map(|reply| {
            let mut follower = follower.clone();
            let end = follower.ends[0];
            let mut tokens = tokenizer.encode(reply, Controls::AsText).into_iter().chain([end]);
            tokens.all(|token| {
                let mut logits = vec![0.0; tokenizer.vocabulary.len()];
                follower.restrict(&mut logits).unwrap();
                logits[token as usize] == 0.0 && (token == end || follower.accept(token).is_ok())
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
