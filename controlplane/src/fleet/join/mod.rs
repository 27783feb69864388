//! The ways to join. Each turns a proof into a [`Ticket`].

mod fleet_token;
mod single_use;
mod static_token;
mod workload;

use limen_identity::{Component, Fingerprint, JoinToken, Role};
use limen_schemas::wire::join_request::Proof;
use limen_snapshot::GrantKind;
use limen_tunnel::INVALID_TOKEN;
use tonic::Status;

use super::Record;
use super::shared::{Life, members};
use crate::api::Call;
use crate::cluster::Change;
use crate::workload::{Attested, Attestor};

/// What a good proof entitles its holder to.
pub(crate) struct Ticket {
    pub(crate) grant: String,
    pub(crate) dns_names: Vec<String>,
    /// As the audit trail spells it.
    pub(crate) token_type: &'static str,
    pub(crate) token_name: Option<String>,
    /// Which of its fleet's tokens the proof was.
    pub(crate) fleet: Option<Life>,
    pub(crate) attested: Option<Box<Attested>>,
}

pub(super) enum Redeemed {
    Ticket(Ticket),
    /// The joiner spent this token already and never got the answer, which was this certificate.
    Retry(Vec<u8>),
}

/// What the joiner is told, and what only the audit trail is.
pub(crate) struct Refusal {
    pub(crate) told: Status,
    pub(crate) truth: Option<String>,
}

/// What a joiner offers, with everything done that needs no database: nothing may wait for the network in a change.
pub(super) enum Offer {
    Token(JoinToken),
    Workload(Box<Attested>),
}

impl Offer {
    pub(super) async fn new(
        attestor: &Attestor,
        call: &Call,
        role: Role,
        proof: Option<&Proof>,
    ) -> Result<Self, Refusal> {
        match proof {
            Some(Proof::Token(token)) => Ok(Self::Token(JoinToken::new(token))),
            Some(Proof::Workload(attestation)) => {
                let kind = if role == Role::Worker { GrantKind::Worker } else { GrantKind::Proxy };
                Ok(Self::Workload(attestor.verify(call, kind, attestation).await?.into()))
            }
            None => Err(Refusal::invalid("there is no proof")),
        }
    }

    /// `known` is the component that has joined with the same key before.
    pub(super) async fn redeem(
        self,
        change: &mut Change<'_>,
        static_tokens: &[(Role, Fingerprint)],
        role: Role,
        known: Option<&Record>,
    ) -> Result<Redeemed, Refusal> {
        match self {
            Self::Workload(attested) => workload::redeem(change, attested).await.map(Redeemed::Ticket),
            Self::Token(token) => {
                if let Some(ticket) = static_token::redeem(&change.live, static_tokens, role, &token)? {
                    return Ok(Redeemed::Ticket(ticket));
                }
                if let Some(ticket) = fleet_token::redeem(change, role, &token)? {
                    return Ok(Redeemed::Ticket(ticket));
                }
                let redeemed = single_use::redeem(change, role, &token, known).await?;
                let unknown =
                    token.number().map_or("the token is unknown", |_| "the fleet token is retired or unknown");
                redeemed.ok_or_else(|| Refusal::invalid(unknown))
            }
        }
    }
}

impl Ticket {
    pub(crate) fn new(grant: &str, token_type: &'static str) -> Self {
        Self {
            grant: grant.to_owned(),
            dns_names: Vec::new(),
            token_type,
            token_name: None,
            fleet: None,
            attested: None,
        }
    }

    /// Notes which component it made. A fleet may yet refuse that.
    pub(super) async fn spend(&self, change: &mut Change<'_>, made: &Component) -> crate::Result<()> {
        if let Some(token) = self.fleet {
            return members::admit(change, made, token).await;
        }
        workload::spend(change, self, &made.id).await?;
        single_use::spend(change, self, &made.id).await
    }
}

impl Refusal {
    fn invalid(truth: &str) -> Self {
        Self { told: Status::permission_denied(INVALID_TOKEN), truth: Some(truth.to_owned()) }
    }
}

impl From<Status> for Refusal {
    fn from(told: Status) -> Self {
        Self { told, truth: None }
    }
}
