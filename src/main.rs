//! The `ggmill` program.

fn main() -> std::process::ExitCode {
    ggmill::cli::main()
}
