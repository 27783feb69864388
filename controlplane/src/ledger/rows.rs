//! The rows of the ledger's tables. A field has the name of its column, and one that ends in `_ms` is in milliseconds.

use serde::{Deserialize, Serialize};
use sqlx::any::AnyRow;
use sqlx::{FromRow, Row as _};

use super::table::{Key, Row};
use crate::store::Value;

macro_rules! rows {
    ($(
        $(#[$doc:meta])*
        $name:ident in $table:literal by ($($key:ident),*) { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub(crate) struct $name {
            $($(#[$field_doc])* pub(crate) $field: $type,)*
        }

        impl Row for $name {
            const TABLE: &str = $table;
            const KEY: &str = stringify!($($key),*);
            const COLUMNS: &str = stringify!($($field),*);

            fn key(&self) -> Key {
                vec![$(self.$key.clone()),*]
            }

            fn values(&self) -> Vec<Value> {
                vec![$(self.$field.clone().into()),*]
            }
        }

        impl FromRow<'_, AnyRow> for $name {
            fn from_row(row: &AnyRow) -> sqlx::Result<Self> {
                Ok(Self { $($field: row.try_get(stringify!($field))?,)* })
            }
        }
    )*};
}

rows! {
    /// A user who may do nothing.
    Lock in "locks" by (user_name) {
        user_name: String,
        reason: String,
        until_ms: Option<i64>,
        /// A lock blocks logins, so by this time the user holds no certificate.
        logins_expire_ms: i64,
    }

    /// Logins that end before their certificates do.
    LoginVoid in "login_voids" by (user_name, id) {
        /// Whose logins they are. The module `people::voids` also has names that stand for everyone, and for browsers.
        user_name: String,
        id: String,
        /// The numbers of the first and the last of them.
        first_login: i64,
        last_login: i64,
        /// For how long after it was issued each of them still works. If this is 0, none works at all.
        lasts_ms: i64,
        /// What their holders are told.
        message: String,
        /// This is 1 while sessions that they started may still need to be killed.
        has_sessions: i64,
        /// By this time all of them have expired anyway.
        logins_expire_ms: i64,
    }

    /// A session that every component must end.
    Kill in "kills" by (session) {
        session: String,
        /// The number of a `Cause` on the wire, unless a responder killed it.
        cause: Option<i64>,
        reason: String,
        killed_ms: i64,
    }

    /// A component that is no longer part of the cluster.
    Revocation in "revocations" by (component) {
        component: String,
        /// This is `revoked`, `cut_off` or `replaced`.
        kind: String,
        revoked_ms: i64,
        grant_name: String,
        /// The pod, job or machine that it joined as, if its platform vouched for it.
        workload: Option<String>,
    }

    /// A single-use token that was used or revoked.
    SpentToken in "spent_tokens" by (name) {
        name: String,
        expires_ms: i64,
    }

    /// The key that an SSH server showed when it was first used.
    HostKeyPin in "host_keys" by (address, resource) {
        address: String,
        /// The resource that had this address at the time.
        resource: String,
        /// The grant of the worker that saw the key. Pins that 0.1 stored have none.
        grant_name: Option<String>,
        public_key: String,
    }

    /// The identity provider's account that first logged in with an address.
    Binding in "accounts" by (address) {
        address: String,
        issuer: String,
        subject: String,
    }
}
