//! Carrying bytes between the TLS inside a session and a plain socket: the user's at one end, the target's at the other.

use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::TlsStream;

/// With the overhead of two layers of TLS, this still fits in one frame of a tunnel.
const BUFFER_BYTES: usize = crate::stream::FRAME_BYTES - 512;

/// Which side failed.
pub enum Broken {
    Session(io::Error),
    Socket(io::Error),
}

/// Returns once each side has ended its half and the other has been told. `count` is given the bytes that were
/// passed on from the session, and to it.
pub async fn both_ways<S: AsyncRead + AsyncWrite + Unpin>(
    session: &mut TlsStream<S>,
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    count: impl Fn(u64, u64),
) -> Result<(), Broken> {
    let (mut inward, mut outward) = (Pump::default(), Pump::default());
    poll_fn(|cx| {
        let read = inward.poll(cx, session, socket).map_err(|fault| fault.of(Broken::Session, Broken::Socket));
        let written = outward.poll(cx, socket, &mut HalfClose(session));
        count(std::mem::take(&mut inward.passed), std::mem::take(&mut outward.passed));
        match (read?, written.map_err(|fault| fault.of(Broken::Socket, Broken::Session))?) {
            (Poll::Ready(()), Poll::Ready(())) => Poll::Ready(Ok(())),
            // TLS reads no further than its own end, and the session around it can still be lost.
            (Poll::Ready(()), Poll::Pending) => {
                let around = Pin::new(session.get_mut().0).poll_read(cx, &mut ReadBuf::new(&mut [0]));
                around.map(|read| Err(Broken::Session(read.err().unwrap_or(io::ErrorKind::UnexpectedEof.into()))))
            }
            (Poll::Pending, _) => Poll::Pending,
        }
    })
    .await
}

/// One direction.
#[derive(Default)]
struct Pump {
    buffer: Vec<u8>,
    unsent: Range<usize>,
    /// How reading ended. What was read before that is passed on first.
    end: Option<io::Result<()>>,
    closed: bool,
    passed: u64,
}

enum Fault {
    Reading(io::Error),
    Writing(io::Error),
}

impl Pump {
    fn poll(
        &mut self,
        cx: &mut Context,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<Result<(), Fault>> {
        let mut to = Pin::new(to);
        while !self.closed {
            while !self.unsent.is_empty() {
                let written = ready!(to.as_mut().poll_write(cx, &self.buffer[self.unsent.clone()]));
                let written = written.map_err(Fault::Writing)?;
                self.unsent.start += written;
                self.passed += written as u64;
            }
            ready!(to.as_mut().poll_flush(cx)).map_err(Fault::Writing)?;
            if let Some(Err(error)) = self.end.take_if(|end| end.is_err()) {
                return Poll::Ready(Err(Fault::Reading(error)));
            } else if self.end.is_some() {
                ready!(to.as_mut().poll_shutdown(cx)).map_err(Fault::Writing)?;
                self.closed = true;
            } else {
                ready!(self.poll_fill(cx, from));
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Takes all that has come, since TLS yields a record at a time and each write is a system call.
    fn poll_fill(&mut self, cx: &mut Context, from: &mut (impl AsyncRead + Unpin)) -> Poll<()> {
        if self.buffer.is_empty() {
            self.buffer = vec![0; BUFFER_BYTES];
        }
        let mut buffer = ReadBuf::new(&mut self.buffer);
        while self.end.is_none() && buffer.remaining() > 0 {
            let before = buffer.remaining();
            match Pin::new(&mut *from).poll_read(cx, &mut buffer) {
                Poll::Ready(Ok(())) if buffer.remaining() < before => {}
                Poll::Ready(end) => self.end = Some(end),
                Poll::Pending if buffer.filled().is_empty() => return Poll::Pending,
                Poll::Pending => break,
            }
        }
        self.unsent = 0..buffer.filled().len();
        Poll::Ready(())
    }
}

impl Fault {
    fn of(self, reader: fn(io::Error) -> Broken, writer: fn(io::Error) -> Broken) -> Broken {
        match self {
            Self::Reading(error) => reader(error),
            Self::Writing(error) => writer(error),
        }
    }
}

/// Shuts down TLS alone. The stream under it stays open, so that it can still say why the session ended.
struct HalfClose<'a, S>(&'a mut TlsStream<S>);

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for HalfClose<'_, S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0).poll_write(cx, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.0.get_mut().1.send_close_notify();
        self.poll_flush(cx)
    }
}
