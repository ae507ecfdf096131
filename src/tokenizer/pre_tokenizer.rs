//! The pre-tokenizers of byte-level BPE: the regular expressions that split a text into pieces, roughly words, before
//! any merging. No token can span two pieces.
//!
//! A GGUF file does not hold the expressions, but only a name for them in `tokenizer.ggml.pre`, so [`RULES`] lists the
//! ones that ggmill knows. The converter finds the name from a tokenizer.json's expressions with
//! [`Rule::with_patterns`], and the tokenizer finds the expressions from the name with [`Rule::named`]. Where llama.cpp
//! splits text differently from the original expressions, [`PreTokenizer`] follows llama.cpp.

use regex_automata::meta::Regex;

/// The last two alternatives of most patterns. They match a run of whitespace, but leave its last character to any word
/// that follows.
const WHITESPACE_ALTERNATIVES: &str = r"|\s+(?!\S)|\s+";
/// The endings of English contractions, as tokenizer.json spells them.
const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// The endings of English contractions, as llama.cpp spells them. Unlike the case-insensitive original, this does not
/// match the long s (`ſ`).
const CONTRACTIONS_IN_LLAMA_CPP: &str = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])";
/// The upper-case and lower-case letter classes of the patterns that split words where the case changes, each with the
/// class that llama.cpp uses in its place.
const LETTER_CASE_REPLACEMENTS: &[(&str, &str)] = &[
    (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{L}\p{M}--a-z]"),
    (r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[\p{L}\p{M}--A-Z]"),
];
/// The start of DeepSeek's pattern for words, which goes on to list all letters that have a case, range by range. Here
/// this prefix stands for the whole pattern.
const DEEPSEEK_WORD_PREFIX: &str = "\\s?[A-Za-z\u{b5}\u{c0}-\u{d6}";
/// A shorter way to write the whole of DeepSeek's pattern for words, which is what is compiled.
const DEEPSEEK_WORD_IN_FULL: &str = concat!(
    r"\s?[\p{LC}&&[A-\x{556}\x{10A0}-\x{10C5}\x{13A0}-\x{13FD}\x{1C90}-\x{2CF3}\x{A640}-\x{A78E}\x{AB70}-\x{104FB}",
    r"\x{10C80}-\x{118DF}\x{1E900}-\x{1E943}]--[\x{10D50}-\x{10D85}]]+"
);
/// DeepSeek's pattern for runs of Chinese, Korean and the other scripts from U+0800 up.
const DEEPSEEK_SCRIPTS: &str = "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+";
/// What [`DEEPSEEK_SCRIPTS`] matches in llama.cpp. When a pattern names no Unicode category, llama.cpp treats all
/// whitespace as ASCII whitespace, which these ranges do not include.
const DEEPSEEK_SCRIPTS_WITHOUT_SPACES: &str = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}--\s]+";

/// Llama 3's pattern, which takes digits in groups of up to three.
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// GPT-2's pattern, which is also the one that a `ByteLevel` pre-tokenizer in tokenizer.json implies.
pub(crate) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
/// Qwen2's pattern, which differs from Llama 3's in taking digits one at a time.
pub(crate) const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// The pattern that makes each digit a piece of its own.
pub(crate) const DIGIT: &str = r"\p{N}";

/// The description of one pre-tokenizer, with the other behaviour that llama.cpp ties to its name.
pub(crate) struct Rule {
    /// The values of `tokenizer.ggml.pre` that select this rule. The converter writes the first, and the others are
    /// llama.cpp's aliases for it.
    pub names: &'static [&'static str],
    /// The regular expressions, as tokenizer.json spells them. Each one further splits the pieces that the one before
    /// left.
    patterns: &'static [&'static str],
    /// The parts of those patterns that llama.cpp treats differently, each with a replacement that matches as llama.cpp
    /// does.
    llama_cpp_replacements: &'static [(&'static str, &'static str)],
    /// Whether a piece that is itself in the vocabulary becomes that token without merging (`ignore_merges` in
    /// tokenizer.json).
    pub prefers_whole_piece: bool,
    /// Whether every text begins with the BOS token, if the metadata does not say.
    pub adds_bos: bool,
}

/// Makes a rule that has only names and patterns.
const fn rule(names: &'static [&'static str], patterns: &'static [&'static str]) -> Rule {
    Rule {
        names,
        patterns,
        llama_cpp_replacements: &[],
        prefers_whole_piece: false,
        adds_bos: false,
    }
}

/// The rule for Gemma 4, which splits only at runs of newlines, and so merges within whole lines.
pub(super) const SPLIT_AT_NEWLINES: Rule = rule(&[], &[r"\n+"]);

/// Every supported pre-tokenizer. Where several have the same patterns, [`Rule::with_patterns`] falls back on the
/// first.
const RULES: &[Rule] = &[
    rule(&["gpt-2", "phi-2"], &[GPT2]),
    rule(&["mpt"], &[GPT2]),
    rule(&["smollm"], &[DIGIT, GPT2]),
    rule(&["starcoder"], &[DIGIT, GPT2]),
    rule(&["refact"], &[DIGIT, GPT2]),
    rule(&["falcon"], &[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]"]),
    rule(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]),
    rule(
        &["qwen35"],
        &[concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|",
            r"\s*[\r\n]+|\s+(?!\S)|\s+"
        )],
    ),
    Rule {
        prefers_whole_piece: true,
        adds_bos: true,
        ..rule(&["llama-bpe", "llama3", "llama-v3"], &[LLAMA3])
    },
    Rule {
        prefers_whole_piece: true,
        adds_bos: true,
        ..rule(&["lfm2"], &[LLAMA3])
    },
    rule(&["dbrx"], &[LLAMA3]),
    rule(&["smaug-bpe"], &[LLAMA3]),
    Rule {
        prefers_whole_piece: true,
        ..rule(
            &["minicpm5"],
            &[
                r"\p{N}{1,3}",
                r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}+| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
            ],
        )
    },
    Rule {
        llama_cpp_replacements: &[(DEEPSEEK_SCRIPTS, DEEPSEEK_SCRIPTS_WITHOUT_SPACES)],
        ..rule(
            &["deepseek-coder"],
            &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_SCRIPTS, DIGIT],
        )
    },
    Rule {
        llama_cpp_replacements: &[
            (DEEPSEEK_WORD_PREFIX, DEEPSEEK_WORD_IN_FULL),
            (DEEPSEEK_SCRIPTS, DEEPSEEK_SCRIPTS_WITHOUT_SPACES),
            ("\u{3000}-", "\u{3001}-"),
            (DIGIT, r"\p{N}+"),
        ],
        ..rule(
            &["deepseek-llm"],
            &[
                r"[\r\n]",
                DEEPSEEK_WORD_PREFIX,
                "\\s?[!-/:-~！-／：-～‘-‟\u{3000}-。]+",
                r"\s+$",
                DEEPSEEK_SCRIPTS,
                DIGIT,
            ],
        )
    },
    Rule {
        llama_cpp_replacements: LETTER_CASE_REPLACEMENTS,
        ..rule(
            &["gpt-4o"],
            &[concat!(
                r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
                r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
                r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
            )],
        )
    },
    rule(
        &["spark2_5"],
        &[
            r"\p{N}{1,3}",
            "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+",
            r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+"##,
            DIGIT,
        ],
    ),
    Rule {
        names: &["tekken"],
        patterns: &[concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
            r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )],
        llama_cpp_replacements: LETTER_CASE_REPLACEMENTS,
        prefers_whole_piece: true,
        adds_bos: true,
    },
];

/// Rewrites a pattern in one standard spelling, so that patterns that differ only in how they are written compare
/// equal.
fn normalize(pattern: &str) -> String {
    let pattern = pattern
        .replace(CONTRACTIONS, CONTRACTIONS_IN_LLAMA_CPP)
        .replace('\r', r"\r")
        .replace('\n', r"\n");
    let pattern = pattern.replace(
        r"\x{4E00}-\x{9FA5}\x{3040}-\x{309F}\x{30A0}-\x{30FF}",
        "\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}",
    );
    if pattern.starts_with(DEEPSEEK_WORD_PREFIX) {
        DEEPSEEK_WORD_PREFIX.into()
    } else if pattern.ends_with(r"|\s+(?!\S)") {
        // Some patterns leave out the last alternative, for the whitespace that the look-ahead does not match.
        pattern + r"|\s+"
    } else {
        pattern
    }
}

impl Rule {
    /// Returns the main name of every rule, separated by commas.
    pub fn all_names() -> String {
        RULES.iter().map(|rule| rule.names[0]).collect::<Vec<_>>().join(", ")
    }

    /// Finds the rule for a value of `tokenizer.ggml.pre`.
    pub fn named(name: &str) -> Result<&'static Self, String> {
        match RULES.iter().find(|rule| rule.names.contains(&name)) {
            Some(rule) => Ok(rule),
            None => Err(format!(
                "the pre-tokenizer {name:?} is not supported; ggmill has {}",
                Self::all_names()
            )),
        }
    }

    /// Finds a rule that has these patterns. If several have them, it returns the first whose name is in `preferred`,
    /// or else the first of all.
    pub fn with_patterns(patterns: &[String], preferred: &[&str]) -> Option<&'static Self> {
        let mut first_match = None;
        for rule in RULES {
            if !rule.has_patterns(patterns) {
                continue;
            }
            if preferred.contains(&rule.names[0]) {
                return Some(rule);
            }
            if first_match.is_none() {
                first_match = Some(rule);
            }
        }
        first_match
    }

    /// Whether the rule's patterns are `patterns`, apart from their spelling.
    fn has_patterns(&self, patterns: &[String]) -> bool {
        let own = self.patterns.iter().map(|pattern| normalize(pattern));
        own.eq(patterns.iter().map(|pattern| normalize(pattern)))
    }

    /// Compiles one of the rule's patterns, with the replacements that make it match as in llama.cpp.
    ///
    /// The regex engine has no look-ahead, which is what keeps its time linear in the text. So
    /// [`WHITESPACE_ALTERNATIVES`] becomes a plain `\s+` with the pattern index [`WHITESPACE_RUN`], and
    /// [`PreTokenizer::split`] does the look-ahead.
    fn compile(&self, pattern: &str) -> Regex {
        let mut pattern = normalize(pattern);
        for (original, replacement) in self.llama_cpp_replacements {
            pattern = pattern.replace(original, replacement);
        }
        let patterns = match pattern.strip_suffix(WHITESPACE_ALTERNATIVES) {
            Some(other_alternatives) => vec![other_alternatives, r"\s+"],
            None => vec![pattern.as_str()],
        };
        Regex::new_many(&patterns).expect("the rules' patterns are valid")
    }
}

/// The index, within a regex from [`Rule::compile`], of the pattern that matches a run of whitespace.
const WHITESPACE_RUN: usize = 1;

/// A [`Rule`] whose patterns are compiled, ready to split text.
pub(super) struct PreTokenizer {
    /// One regex for each of the rule's patterns, in the order in which they are applied.
    stages: Vec<Regex>,
    /// Whether a piece that is itself in the vocabulary becomes that token without merging.
    pub prefers_whole_piece: bool,
}

impl PreTokenizer {
    pub fn new(rule: &Rule) -> Self {
        Self {
            stages: rule.patterns.iter().map(|pattern| rule.compile(pattern)).collect(),
            prefers_whole_piece: rule.prefers_whole_piece,
        }
    }

    /// Splits `text` into pieces. Each match is a piece, and so is the text between two matches, so nothing is lost.
    pub fn split<'a>(&self, text: &'a str) -> Vec<&'a str> {
        let mut pieces = vec![text];
        for stage in &self.stages {
            for mut rest in std::mem::take(&mut pieces) {
                while let Some(found) = stage.find(rest) {
                    let start = found.start();
                    let mut end = found.end();
                    // This is the look-ahead of `\s+(?!\S)`: if more text follows a run of whitespace, the run gives up
                    // its last character, unless that is its only one.
                    let last_char_start = rest.floor_char_boundary(end - 1);
                    if found.pattern().as_usize() == WHITESPACE_RUN && end < rest.len() && last_char_start > start {
                        end = last_char_start;
                    }
                    pieces.push(&rest[..start]);
                    pieces.push(&rest[start..end]);
                    rest = &rest[end..];
                }
                pieces.push(rest);
            }
            pieces.retain(|piece| !piece.is_empty());
        }
        pieces
    }
}
