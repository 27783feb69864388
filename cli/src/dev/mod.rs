//! `limen dev`: a whole cluster on loopback, made with the same commands that make a real one.

mod process;
mod seed;
mod sshd;
mod stack;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::Parser;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Where the cluster lives. It is made if need be, and resumed if not
    #[arg(long, required = true)]
    dir: Option<PathBuf>,
    /// The proxy's port
    #[arg(long, default_value_t = 3443, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    #[command(flatten)]
    sign_on: limen_control_plane::SignOnArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Log LIMEN_HOME in to a development stack as anyone, from the stack's own keys
    Login {
        /// The person's address
        email: String,
        /// The stack's folder
        #[arg(long)]
        dir: PathBuf,
        /// A group that the identity provider would put them in
        #[arg(long = "idp-group", value_name = "GROUP")]
        idp_groups: Vec<String>,
        /// How long the login lasts [default: the policy's login_ttl]
        #[arg(long, value_name = "DURATION")]
        ttl: Option<String>,
    },
    /// Become one of a stack's programs, and end when the stack does
    #[command(hide = true)]
    Run {
        #[arg(trailing_var_arg = true, required = true)]
        words: Vec<OsString>,
    },
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args.command {
        None => stack::run(&args.dir.context("pass --dir")?, args.port, &args.sign_on)?,
        Some(Command::Login { email, dir, idp_groups, ttl }) => {
            let layout = seed::Layout::at(&dir)?;
            ensure!(layout.is_seeded(), "`{0}` holds no stack; start one with `limen dev --dir {0}`", dir.display());
            let mut identity = stack::identity(&layout, &email, crate::login::home()?.dir(), ttl.as_deref())?;
            process::output(identity.args(idp_groups.iter().map(|group| format!("--idp-group={group}"))))?;
            eprintln!("Logged in to dev as {email}.");
        }
        Some(Command::Run { words }) => return become_program(&words),
    }
    Ok(ExitCode::SUCCESS)
}

fn become_program(words: &[OsString]) -> anyhow::Result<ExitCode> {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
    let (program, args) = words.split_first().context("name a program")?;
    Ok(match program.to_str() {
        Some(process::CONTROL_PLANE) => limen_control_plane::main(Parser::try_parse_from(words)?),
        Some(process::PROXY) => limen_proxy::main(Parser::try_parse_from(words)?),
        Some(process::WORKER) => limen_worker::main(Parser::try_parse_from(words)?),
        _ => return Err(std::process::Command::new(program).args(args).exec().into()),
    })
}
