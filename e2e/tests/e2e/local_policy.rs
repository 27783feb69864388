//! local_policy
