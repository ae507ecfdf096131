//! Checks that the examples in the help and in the manual stay valid.

use super::*;

/// Parses each line of `text` that is a ggmill command, up to any comment or redirection. Returns how many there were.
fn parse_examples(text: &str) -> usize {
    let commands: Vec<&str> = text
        .lines()
        .map(str::trim)
        .filter(|line| line.starts_with("ggmill "))
        .collect();
    for line in &commands {
        let words = shlex::split(line).unwrap().into_iter().take_while(|word| word != ">");
        let (words, _) = arguments::normalize(Program::command(), words.map(Into::into).collect());
        if let Err(error) = Program::try_parse_from(words) {
            panic!("{line}: {error}");
        }
    }
    commands.len()
}

#[test]
fn each_command_has_an_example_that_parses_and_a_line_in_the_manual() {
    let manual = std::fs::read_to_string("docs/commands.md").unwrap();
    for command in Program::command().get_subcommands() {
        let name = command.get_name();
        let help = command.get_after_help().unwrap().to_string();
        assert!(
            parse_examples(&help) > 0 && help.contains(&format!("ggmill {name} ")),
            "{name}"
        );
        assert!(manual.contains(&format!("`{name} ")), "{name}");
    }
}

#[test]
fn the_commands_in_the_manual_parse() {
    let pages = std::fs::read_dir("docs")
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain(["README.md".into()]);
    let text: String = pages.map(|page| std::fs::read_to_string(page).unwrap()).collect();
    assert!(text.split("```").skip(1).step_by(2).map(parse_examples).sum::<usize>() >= 10);
}
