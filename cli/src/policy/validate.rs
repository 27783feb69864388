//! `limen validate`.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::Args;
use limen_compiler::{Diagnostics, compile};

use super::{Input, count};
use crate::output::{self, Format};

#[derive(Args)]
pub(crate) struct Validate {
    #[command(flatten)]
    input: Input,
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

impl Validate {
    pub(super) fn run(self) -> Result<ExitCode> {
        let result = compile(&self.input.source()?);
        if self.format == Format::Json {
            let diagnostics = result.as_ref().map_or_else(|errors| errors, |compiled| &compiled.warnings);
            output::json(diagnostics)?;
            return Ok(if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }

        let compiled = result.map_err(|diagnostics| refuse(&diagnostics, "the policy"))?;
        let (policy, warnings) = (&compiled.policy, compiled.warnings.warnings());
        if warnings > 0 {
            anstream::eprintln!("{}\n", compiled.warnings.styled());
        }
        let contents = [
            count(policy.resources().len() - 1, "resource"),
            count(policy.rulebook().rules.len(), "rule"),
            count(policy.rulebook().tests.len(), "passing test"),
            count(warnings, "warning"),
        ];
        writeln!(anstream::stdout(), "The policy of `{}` is valid: {}.", compiled.cluster, contents.join(", "))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Shows the diagnostics, and returns the one-line error to end on.
pub(super) fn refuse(diagnostics: &Diagnostics, what: &str) -> anyhow::Error {
    anstream::eprintln!("{}\n", diagnostics.styled());
    anyhow!("{what} has {}", count(diagnostics.errors(), "error"))
}
