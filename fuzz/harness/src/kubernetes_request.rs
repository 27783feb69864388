//! What the worker reads of a request's method, path and query. An input is whether it asks to upgrade, then the line.

use limen_worker::fuzzing::kubernetes_request;

use crate::at_depth;

pub(crate) fn read(input: &[u8]) -> bool {
    let [upgrade, line @ ..] = input else { return false };
    kubernetes_request(&String::from_utf8_lossy(line), upgrade % 2 == 1)
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    vec![
        at_depth(0, b"GET /version"),
        at_depth(0, b"PATCH /apis/apps/v1/namespaces/a/deployments/d/scale?fieldManager=kubectl"),
        at_depth(0, b"GET /api/v1/nodes/n/proxy/metrics"),
        at_depth(1, b"GET /api/v1/pods?watch=true&fieldSelector=metadata.name%3Dp"),
        at_depth(1, b"POST /api/v1/namespaces/a/pods/p/exec?command=sh&command=-c&command=echo+%27a%27&tty=true"),
    ]
}
