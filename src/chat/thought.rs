//! Tells a reasoning model's thought from its answer.

/// What opens and what closes a thought.
const MARKERS: [[&str; 2]; 3] = [
    ["<think>", "</think>"],
    ["<|channel>thought", "<channel|>"],
    ["<|channel|>analysis<|message|>", "<|end|>"],
];

/// gpt-oss also marks its answer.
fn unmarked(answer: &str) -> &str {
    answer
        .split_once("<|channel|>final<|message|>")
        .map_or(answer, |(_, rest)| rest)
}

/// The thought that `reply` begins with, if any, and the answer. Some templates open the thought themselves, at the end
/// of `prompt`. A thought that was cut short has no answer.
pub(super) fn split<'a>(prompt: &str, reply: &'a str) -> (Option<&'a str>, &'a str) {
    let opened = MARKERS.iter().find_map(|&[opening, closing]| {
        let in_prompt = prompt.trim_end().ends_with(opening).then_some(reply);
        Some((reply.trim_start().strip_prefix(opening).or(in_prompt)?, closing))
    });
    let Some((rest, closing)) = opened else {
        return (None, unmarked(reply));
    };
    let (thought, answer) = rest.split_once(closing).unwrap_or((rest, ""));
    (
        Some(thought.trim_matches('\n')),
        unmarked(answer).trim_start_matches('\n'),
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_reply_that_begins_with_a_thought_has_one() {
        for (prompt, reply, expected) in [
            ("assistant\n", "<think>\nwhy\n</think>\n\nso", (Some("why"), "so")),
            ("assistant\n<think>\n", "why</think>so", (Some("why"), "so")),
            ("model\n", "<|channel>thought\nwhy<channel|>so", (Some("why"), "so")),
            ("assistant", "<|channel|>final<|message|>so", (None, "so")),
            (
                "assistant",
                "<|channel|>analysis<|message|>why<|end|><|start|>assistant<|channel|>final<|message|>so",
                (Some("why"), "so"),
            ),
            ("assistant\n", "<think>cut sh", (Some("cut sh"), "")),
            ("<think>\n\n</think>\n\n", "so", (None, "so")),
            (
                "assistant\n",
                "write <think> and </think>",
                (None, "write <think> and </think>"),
            ),
        ] {
            assert_eq!(super::split(prompt, reply), expected);
        }
    }
}
