//! Who may bring a component or a bot into the cluster, and as what.

use std::collections::BTreeMap;
use std::time::Duration;

pub use limen_schemas::policy::GrantKind;
use serde::{Deserialize, Serialize};

use crate::{Selector, Subject};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub name: String,
    pub kind: GrantKind,
    /// A worker's labels come from here, never from its own claim.
    pub labels: BTreeMap<String, String>,
    /// How long after its certificate expired a component may still renew it.
    pub renew_grace: Duration,
    pub join: Join,
}

/// The proof that joining takes. Every list is sorted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Join {
    Token { max_ttl: Duration, dns_names: Vec<String>, minters: Vec<Subject> },
    Fleet { max_ttl: Duration, overlap: Duration, max_members: Option<u32>, minters: Vec<Subject> },
    Static,
    Oidc { issuer: String, jwks: Option<String>, claims: BTreeMap<String, Vec<String>> },
    AwsIam { account: String, roles: Vec<String> },
}

impl Grant {
    /// Whether this is a worker grant whose labels match `via`.
    pub fn satisfies(&self, via: &Selector) -> bool {
        self.kind == GrantKind::Worker && via.matches(|key| self.labels.get(key).map(String::as_str))
    }
}

impl Join {
    /// The method as policy spells it.
    pub fn method(&self) -> &'static str {
        match self {
            Self::Token { .. } => "token",
            Self::Fleet { .. } => "fleet",
            Self::Static => "static",
            Self::Oidc { .. } => "oidc",
            Self::AwsIam { .. } => "aws-iam",
        }
    }

    /// Who, besides admins, may create tokens.
    pub fn minters(&self) -> &[Subject] {
        match self {
            Self::Token { minters, .. } | Self::Fleet { minters, .. } => minters,
            Self::Static | Self::Oidc { .. } | Self::AwsIam { .. } => &[],
        }
    }
}
