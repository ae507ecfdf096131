//! Built-in templates of common formats, for a model whose own is missing or wrong. They know no tools and no thoughts.

use crate::tokenizer::{Token, Tokenizer};

pub(crate) struct Format {
    /// llama.cpp's name for it.
    pub name: &'static str,
    /// What stands before a role, between the role and its words, and after those.
    frame: [&'static str; 3],
    assistant: &'static str,
    /// The tokens that it needs. The first ends a turn.
    markers: &'static [&'static str],
}

pub(crate) static FORMATS: [Format; 3] = [
    Format {
        name: "chatml",
        frame: ["<|im_start|>", "\n", "<|im_end|>\n"],
        assistant: "assistant",
        markers: &["<|im_end|>", "<|im_start|>"],
    },
    Format {
        name: "llama3",
        frame: ["<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>"],
        assistant: "assistant",
        markers: &["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
    },
    Format {
        name: "gemma",
        frame: ["<start_of_turn>", "\n", "<end_of_turn>\n"],
        assistant: "model",
        markers: &["<end_of_turn>", "<start_of_turn>"],
    },
];

impl Format {
    /// The one whose markers are all tokens, and the token that ends its turns.
    pub fn fitting(tokenizer: &Tokenizer) -> Option<(&'static Self, Token)> {
        FORMATS.iter().find_map(|format| {
            let tokens = format.markers.iter().map(|marker| tokenizer.special(marker));
            Some((format, tokens.collect::<Option<Vec<_>>>()?[0]))
        })
    }

    pub fn source(&self) -> String {
        let [before, between, after] = self.frame;
        let assistant = self.assistant;
        [
            "{% for message in messages %}",
            &format!("{before}{{{{ '{assistant}' if message.role == 'assistant' else message.role }}}}"),
            &format!("{between}{{{{ message.content }}}}{after}"),
            "{% endfor %}{% if add_generation_prompt %}",
            &format!("{before}{assistant}{between}"),
            "{% endif %}",
        ]
        .concat()
    }
}
