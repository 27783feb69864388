use std::process::ExitCode;

fn main() -> ExitCode {
    limen::main()
}
