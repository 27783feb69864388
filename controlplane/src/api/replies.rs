//! The answer of a streaming method.

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status};

use crate::Result;

/// Messages that wait for a slow reader.
const STREAM_BUFFER: usize = 8;

pub(crate) type Stream<T> = ReceiverStream<Result<T>>;

/// Where a streaming method puts its messages.
pub(crate) struct Replies<T>(mpsc::Sender<Result<T>>);

impl<T> Replies<T> {
    pub(crate) fn new() -> (Self, Response<Stream<T>>) {
        let (sender, receiver) = mpsc::channel(STREAM_BUFFER);
        (Self(sender), Response::new(ReceiverStream::new(receiver)))
    }

    pub(crate) async fn send(&self, message: T) -> Result<()> {
        self.0.send(Ok(message)).await.map_err(|_| Status::cancelled("the caller has gone"))
    }

    pub(crate) async fn closed(&self) {
        self.0.closed().await;
    }

    pub(crate) async fn finish(self, outcome: Result<()>) {
        if let Err(status) = outcome {
            let _ = self.0.send(Err(status)).await;
        }
    }
}

impl<T> Clone for Replies<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
