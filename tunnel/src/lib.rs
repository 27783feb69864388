//! Being connected to a cluster: dialling, streams, joining, and following the snapshot.
