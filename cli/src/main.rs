use std::process::ExitCode;

/// Compiling a large policy is millions of small allocations, which this makes markedly cheaper.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    limen::main()
}
