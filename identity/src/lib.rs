//! Who someone is: certificate profiles, keys on disk, TLS configurations.
