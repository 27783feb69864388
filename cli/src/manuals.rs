//! Completions and manual pages. This program makes the daemons' too, which spares them the generators.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Context;
use clap::builder::PossibleValuesParser;
use clap::{Args, CommandFactory, Subcommand};

type Describe = fn() -> clap::Command;

const PROGRAMS: &[(&str, Describe)] = &[
    ("limen", crate::Cli::command),
    #[cfg(feature = "dev")]
    ("limen-control-plane", limen_control_plane::Args::command),
    #[cfg(feature = "dev")]
    ("limen-proxy", limen_proxy::Invocation::command),
    #[cfg(feature = "dev")]
    ("limen-worker", limen_worker::Invocation::command),
];

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Print a shell's completion script
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
        #[command(flatten)]
        of: Program,
    },
    /// Write the manual pages into a folder
    Man {
        /// The folder, which is made if it is missing
        dir: PathBuf,
        #[command(flatten)]
        of: Program,
    },
}

#[derive(Args)]
pub(crate) struct Program {
    /// The program to describe
    #[arg(long, value_name = "NAME", default_value = "limen")]
    #[arg(value_parser = PossibleValuesParser::new(PROGRAMS.iter().map(|(name, _)| name)))]
    program: String,
}

pub(crate) fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Completions { shell, of } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut of.command()?, &of.program, &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Command::Man { dir, of } => {
            let command = of.command()?;
            std::fs::create_dir_all(&dir)
                .and_then(|()| clap_mangen::generate_to(command, &dir))
                .with_context(|| format!("cannot write in `{}`", dir.display()))
        }
    }
}

impl Program {
    fn command(&self) -> anyhow::Result<clap::Command> {
        let found = PROGRAMS.iter().find(|(name, _)| *name == self.program);
        found.map(|(_, command)| command()).with_context(|| format!("there is no program `{}`", self.program))
    }
}
