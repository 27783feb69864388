//! `limen admin token`.

use std::io::{self, Write};
use std::time::Duration;

use limen_schemas::wire::{ComponentKind, CreateTokenRequest, RevokeTokenRequest, TokenInfo, TokensRequest};
use serde_json::json;

use crate::cluster::Cluster;
use crate::output::{self, Listing};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print a token that works once
    Create {
        #[arg(long)]
        kind: Kind,
        /// Picks the grant that gives this label
        #[arg(long = "label", value_name = "KEY=VALUE", value_parser = output::label)]
        labels: Vec<(String, String)>,
        /// The grant to join through
        #[arg(long, value_name = "NAME")]
        grant: Option<String>,
        /// How long it stays usable [default: 15m]
        #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
        ttl: Option<Duration>,
        /// A name that the proxy's certificate may carry
        #[arg(long = "dns-name", value_name = "NAME")]
        dns_names: Vec<String>,
    },
    /// List the tokens that could still be used
    List(Listing),
    /// Make a token unusable
    Revoke { name: String },
}

#[derive(Clone, clap::ValueEnum)]
pub(crate) enum Kind {
    Worker,
    Proxy,
}

pub(super) fn run(cluster: &Cluster, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create { kind, labels, grant, ttl, dns_names } => {
            let kind = match kind {
                Kind::Worker => ComponentKind::Worker,
                Kind::Proxy => ComponentKind::Proxy,
            };
            let ttl_ms = ttl.map(|ttl| ttl.as_millis().try_into().unwrap_or(u64::MAX));
            let labels = labels.into_iter().collect();
            let request = CreateTokenRequest { kind: kind.into(), grant, labels, ttl_ms, dns_names };
            let created = cluster.call(cluster.admin().create_token(request))?;
            let TokenInfo { name, grant, expires_ms, .. } = created.info.unwrap_or_default();
            eprintln!(
                "Token {name} lets one {kind} join through the grant {grant}, until {}.",
                output::time(expires_ms)
            );
            Ok(writeln!(io::stdout(), "{}", created.token)?)
        }
        Command::List(listing) => {
            let tokens = cluster.call(cluster.admin().tokens(TokensRequest {}))?.tokens;
            let to_json = |token: &TokenInfo| {
                json!({
                    "name": token.name, "kind": token.kind().to_string(), "grant": token.grant, "type": token.r#type,
                    "dns_names": token.dns_names, "created_by": token.created_by, "expires": output::time(token.expires_ms),
                })
            };
            let to_row = |token: &TokenInfo| {
                let TokenInfo { name, grant, r#type, created_by, expires_ms, .. } = token.clone();
                [name, token.kind().to_string(), grant, r#type, created_by, output::time(expires_ms)]
            };
            let headings = ["NAME", "KIND", "GRANT", "TYPE", "CREATED BY", "EXPIRES"];
            listing.print(&tokens, to_json, headings, to_row, "No token is waiting to be used.")
        }
        Command::Revoke { name } => {
            cluster.call(cluster.admin().revoke_token(RevokeTokenRequest { name: name.clone() }))?;
            super::done(format_args!("Revoked the token {name}."))
        }
    }
}
