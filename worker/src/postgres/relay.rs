//! Carrying messages both ways after the login. A read costs one write to the journal and one onwards, at most.

use std::future::pending;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use limen_postgres::{Inspector, Messages, sqlstate};
use limen_schemas::wire::postgres_query::Action;
use limen_schemas::wire::{Cause, PostgresQuery, Reason};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};

use super::login::Connection;
use super::server::{Backend, Server, reported};
use crate::session::Session;
use crate::spool::Journal;
use crate::user_tls::failure;

pub(super) struct Relay<'a> {
    pub(super) session: &'a Session,
    pub(super) journal: &'a Journal,
    pub(super) server: &'a Server,
    /// Set once the server has named it.
    pub(super) backend: &'a OnceLock<Backend>,
}

impl Relay<'_> {
    pub(super) async fn run(&self, user: impl AsyncRead + AsyncWrite, server: Connection) -> Result<(), Reason> {
        let ((from_user, mut to_user), (from_server, to_server)) = (split(user), split(server.tls));
        send(&mut to_user, &server.greeting).await.map_err(|error| failure(&error))?;
        let finished = AtomicBool::new(false);
        let upload = async {
            finished.store(self.upload(from_user, to_server).await?, Ordering::Relaxed);
            pending().await
        };
        let ended = tokio::select! {
            biased;
            ended = self.download(server.messages, from_server, to_user) => ended,
            ended = upload => ended,
        };
        match ended {
            Err(reason) if finished.into_inner() && reason.cause() == Cause::Interrupted => Ok(()),
            ended => ended,
        }
    }

    /// Says whether the client said goodbye. If not, the server has stopped reading. Either way it has the last word.
    async fn upload(
        &self,
        mut user: impl AsyncRead + Unpin,
        mut server: impl AsyncWrite + Unpin,
    ) -> Result<bool, Reason> {
        let mut inspector = Inspector::default();
        while user.read_buf(inspector.space()).await.map_err(|error| failure(&error))? > 0 {
            while let Some(batch) = inspector.batch()? {
                self.journal.queries(batch.queries)?;
                if send(&mut server, &batch.bytes).await.is_err() {
                    return Ok(false);
                }
                self.journal.count(batch.bytes.len() as u64, 0);
                if let (true, Some(backend)) = (batch.cancel, self.backend.get()) {
                    self.journal.queries(vec![entry(Action::Cancel, String::new())])?;
                    backend.cancel(self.session).await;
                }
                if batch.last {
                    return Ok(true);
                }
            }
        }
        Err(Reason::new(Cause::Closed, "the user disconnected"))
    }

    async fn download(
        &self,
        mut messages: Messages,
        mut server: impl AsyncRead + Unpin,
        mut user: impl AsyncWrite + Unpin,
    ) -> Result<(), Reason> {
        let mut ready = false;
        loop {
            while let Some(head) = messages.head()? {
                match head.tag {
                    b'K' => drop(self.backend.set(Backend { server: self.server.clone(), key: head.body.to_vec() })),
                    b'Z' => ready = true,
                    // A server looks the role and the database up only after it has accepted the proof.
                    b'E' if !ready => return Err(reported(head.body)),
                    // Only the code: the message may quote a bound value.
                    b'E' => {
                        let code = sqlstate(head.body).unwrap_or_default();
                        self.journal.queries(vec![entry(Action::Error, code)])?;
                    }
                    _ => {}
                }
            }
            let bytes = messages.take();
            send(&mut user, &bytes).await.map_err(|error| failure(&error))?;
            self.journal.count(0, bytes.len() as u64);
            drop(bytes);
            let lost =
                |error| Reason::new(Cause::Interrupted, "the connection to the server was lost").with_detail(error);
            if server.read_buf(messages.space()).await.map_err(lost)? == 0 {
                return Ok(());
            }
        }
    }
}

async fn send(to: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}

fn entry(action: Action, name: String) -> PostgresQuery {
    PostgresQuery { action: action.into(), name, ..PostgresQuery::default() }
}
