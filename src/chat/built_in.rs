//! Built-in chat templates for common prompt formats, for a model whose own template is missing or wrong.
//!
//! A user picks one by name with `--chat-template`, and `ggmill check` suggests the one that fits a model's vocabulary.
//! They support neither tool calls nor reasoning.

use crate::tokenizer::{Token, Tokenizer};

/// A prompt format in which each turn is `{before_role}ROLE{after_role}CONTENT{after_content}`.
pub(crate) struct BuiltInTemplate {
    /// The name that llama.cpp gives to this format.
    pub name: &'static str,
    before_role: &'static str,
    after_role: &'static str,
    after_content: &'static str,
    /// The name that this format gives to the assistant's role.
    assistant_role: &'static str,
    /// The special tokens that a vocabulary must have to use this format. The first is the end-of-turn token.
    special_tokens: &'static [&'static str],
}

/// All built-in templates, in the order in which they are tried against a vocabulary.
pub(crate) static BUILT_IN_TEMPLATES: [BuiltInTemplate; 3] = [
    BuiltInTemplate {
        name: "chatml",
        before_role: "<|im_start|>",
        after_role: "\n",
        after_content: "<|im_end|>\n",
        assistant_role: "assistant",
        special_tokens: &["<|im_end|>", "<|im_start|>"],
    },
    BuiltInTemplate {
        name: "llama3",
        before_role: "<|start_header_id|>",
        after_role: "<|end_header_id|>\n\n",
        after_content: "<|eot_id|>",
        assistant_role: "assistant",
        special_tokens: &["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
    },
    BuiltInTemplate {
        name: "gemma",
        before_role: "<start_of_turn>",
        after_role: "\n",
        after_content: "<end_of_turn>\n",
        assistant_role: "model",
        special_tokens: &["<end_of_turn>", "<start_of_turn>"],
    },
];

impl BuiltInTemplate {
    /// Finds the first template whose special tokens are all in the tokenizer's vocabulary.
    pub fn for_vocabulary(tokenizer: &Tokenizer) -> Option<&'static Self> {
        let is_special_token = |text: &&str| tokenizer.special(text).is_some();
        BUILT_IN_TEMPLATES
            .iter()
            .find(|template| template.special_tokens.iter().all(is_special_token))
    }

    /// Returns the id of this format's end-of-turn token, if the vocabulary has it.
    pub fn end_of_turn(&self, tokenizer: &Tokenizer) -> Option<Token> {
        tokenizer.special(self.special_tokens[0])
    }

    /// Writes this format as a Jinja chat template.
    pub fn to_jinja(&self) -> String {
        let role = format!(
            "{{{{ '{}' if message.role == 'assistant' else message.role }}}}",
            self.assistant_role
        );
        [
            "{% for message in messages %}",
            self.before_role,
            &role,
            self.after_role,
            "{{ message.content }}",
            self.after_content,
            "{% endfor %}{% if add_generation_prompt %}",
            self.before_role,
            self.assistant_role,
            self.after_role,
            "{% endif %}",
        ]
        .concat()
    }
}
