//! The rules that cut a text into the pieces within which byte pairs merge: `tokenizer.ggml.pre`.

use regex_automata::meta::Regex;

/// How most patterns end: a run of white space, which leaves its last character to whatever follows it.
const SPACE_RUN: &str = r"|\s+(?!\S)|\s+";
const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// How llama.cpp spells it. Unlike the original, this leaves out the long s.
const CONTRACTIONS_BY_CASE: &str = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])";
/// The two classes of letters in the rules that cut where the case changes, and what llama.cpp has in their place.
const CASE_CLASSES: &[(&str, &str)] = &[
    (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{L}\p{M}--a-z]"),
    (r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[\p{L}\p{M}--A-Z]"),
];
/// DeepSeek lists the letters that have a case one by one. This is how its pattern begins.
const CASED_WORD: &str = "\\s?[A-Za-z\u{b5}\u{c0}-\u{d6}";
const CASED_WORD_IN_FULL: &str = concat!(
    r"\s?[\p{LC}&&[A-\x{556}\x{10A0}-\x{10C5}\x{13A0}-\x{13FD}\x{1C90}-\x{2CF3}\x{A640}-\x{A78E}\x{AB70}-\x{104FB}",
    r"\x{10C80}-\x{118DF}\x{1E900}-\x{1E943}]--[\x{10D50}-\x{10D85}]]+"
);
const DEEPSEEK_SCRIPTS: &str = "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+";
/// In a pattern that names no Unicode category, llama.cpp sees all white space as ASCII's.
const SCRIPTS_WITHOUT_SPACES: &str = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}--\s]+";

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(crate) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub(crate) const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(crate) const DIGIT: &str = r"\p{N}";

pub(crate) struct Rule {
    /// The first is written; the others are llama.cpp's other names for the same behaviour.
    pub names: &'static [&'static str],
    /// As tokenizer.json spells them. Each cuts the pieces that the one before left.
    patterns: &'static [&'static str],
    /// Parts of those, and what llama.cpp has in their place.
    departures: &'static [(&'static str, &'static str)],
    /// A piece that is itself a token is not merged.
    pub whole_piece_first: bool,
    /// Whether a text begins with BOS if the metadata is silent.
    pub adds_bos: bool,
}

const fn rule(names: &'static [&'static str], patterns: &'static [&'static str]) -> Rule {
    Rule {
        names,
        patterns,
        departures: &[],
        whole_piece_first: false,
        adds_bos: false,
    }
}

/// Gemma 4 merges within lines.
pub(super) const LINES: Rule = rule(&[], &[r"\n+"]);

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
        whole_piece_first: true,
        adds_bos: true,
        ..rule(&["llama-bpe", "llama3", "llama-v3"], &[LLAMA3])
    },
    Rule {
        whole_piece_first: true,
        adds_bos: true,
        ..rule(&["lfm2"], &[LLAMA3])
    },
    rule(&["dbrx"], &[LLAMA3]),
    rule(&["smaug-bpe"], &[LLAMA3]),
    Rule {
        whole_piece_first: true,
        ..rule(
            &["minicpm5"],
            &[
                r"\p{N}{1,3}",
                r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}+| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
            ],
        )
    },
    Rule {
        departures: &[(DEEPSEEK_SCRIPTS, SCRIPTS_WITHOUT_SPACES)],
        ..rule(
            &["deepseek-coder"],
            &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_SCRIPTS, DIGIT],
        )
    },
    Rule {
        departures: &[
            (CASED_WORD, CASED_WORD_IN_FULL),
            (DEEPSEEK_SCRIPTS, SCRIPTS_WITHOUT_SPACES),
            ("\u{3000}-", "\u{3001}-"),
            (DIGIT, r"\p{N}+"),
        ],
        ..rule(
            &["deepseek-llm"],
            &[
                r"[\r\n]",
                CASED_WORD,
                "\\s?[!-/:-~！-／：-～‘-‟\u{3000}-。]+",
                r"\s+$",
                DEEPSEEK_SCRIPTS,
                DIGIT,
            ],
        )
    },
    Rule {
        departures: CASE_CLASSES,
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
        departures: CASE_CLASSES,
        whole_piece_first: true,
        adds_bos: true,
    },
];

/// One spelling for patterns that differ only in how they are written.
fn canonical(pattern: &str) -> String {
    let pattern = pattern
        .replace(CONTRACTIONS, CONTRACTIONS_BY_CASE)
        .replace('\r', r"\r")
        .replace('\n', r"\n");
    let pattern = pattern.replace(
        r"\x{4E00}-\x{9FA5}\x{3040}-\x{309F}\x{30A0}-\x{30FF}",
        "\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}",
    );
    if pattern.starts_with(CASED_WORD) {
        CASED_WORD.into()
    } else if pattern.ends_with(r"|\s+(?!\S)") {
        pattern + r"|\s+"
    } else {
        pattern
    }
}

impl Rule {
    pub fn all_names() -> String {
        RULES.iter().map(|rule| rule.names[0]).collect::<Vec<_>>().join(", ")
    }

    pub fn named(name: &str) -> Result<&'static Self, String> {
        let found = RULES.iter().find(|rule| rule.names.contains(&name));
        found.ok_or_else(|| {
            format!(
                "the pre-tokenizer {name:?} is not supported; ggmill has {}",
                Self::all_names()
            )
        })
    }

    /// A rule that cuts as `patterns` do: one of the `preferred`, or else the first.
    pub fn with_patterns(patterns: &[String], preferred: &[&str]) -> Option<&'static Self> {
        let wanted = || patterns.iter().map(|pattern| canonical(pattern));
        RULES
            .iter()
            .filter(|rule| rule.patterns.iter().map(|pattern| canonical(pattern)).eq(wanted()))
            .min_by_key(|rule| !preferred.contains(&rule.names[0]))
    }
}

pub(super) struct PreTokenizer {
    /// In each, pattern 1 is a run of white space, if the rule has one.
    stages: Vec<Regex>,
    pub whole_piece_first: bool,
}

impl PreTokenizer {
    pub fn new(rule: &Rule) -> Self {
        // The look-ahead is done by hand, which keeps matching linear in the text.
        let compile = |pattern: &&str| {
            let departures = rule.departures.iter();
            let pattern = departures.fold(canonical(pattern), |pattern, (part, other)| {
                pattern.replace(part, other)
            });
            let patterns = pattern
                .strip_suffix(SPACE_RUN)
                .map_or(vec![pattern.as_str()], |rest| vec![rest, r"\s+"]);
            Regex::new_many(&patterns).expect("the rules' patterns are valid")
        };
        Self {
            stages: rule.patterns.iter().map(compile).collect(),
            whole_piece_first: rule.whole_piece_first,
        }
    }

    pub fn split<'a>(&self, text: &'a str) -> Vec<&'a str> {
        let mut pieces = vec![text];
        for stage in &self.stages {
            for mut rest in std::mem::take(&mut pieces) {
                while let Some(found) = stage.find(rest) {
                    let start = found.start();
                    let mut end = found.end();
                    let last = rest.floor_char_boundary(end - 1);
                    if found.pattern().as_usize() == 1 && end < rest.len() && last > start {
                        end = last;
                    }
                    pieces.extend([&rest[..start], &rest[start..end]]);
                    rest = &rest[end..];
                }
                pieces.push(rest);
            }
            pieces.retain(|piece| !piece.is_empty());
        }
        pieces
    }
}
