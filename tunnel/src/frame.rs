//! Framing on a session's stream.
//!
//! Each side first sends one message behind a four-byte length. After that, bytes towards the target go as they are.
//! Bytes from a proxy to a user stay framed, so that the last frame can say why the session ended.

use std::io;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use limen_schemas::wire::answer::Outcome;
use limen_schemas::wire::{Answer, Reason};
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Room for a user's name with all its groups, or for one HTTP/2 frame of data.
const MAX_BYTES: usize = 128 * 1024;

/// Set in the length of the frame that holds a [`Reason`].
const END: u32 = 1 << 31;

const ANSWER_DEADLINE: Duration = Duration::from_secs(5);

/// A length and a body, to be written with `write_all_buf`.
pub type Frame = bytes::buf::Chain<Bytes, Bytes>;

pub async fn write(to: &mut (impl AsyncWrite + Unpin), message: &impl Message) -> io::Result<()> {
    to.write_all_buf(&mut framed(0, message.encode_to_vec().into())).await?;
    to.flush().await
}

/// Answers whoever opened a session or a tunnel. A refusal also closes the stream.
pub async fn answer(to: &mut (impl AsyncWrite + Unpin), outcome: Outcome) -> io::Result<()> {
    let refused = matches!(outcome, Outcome::Refused(_));
    let answering = async {
        write(to, &Answer { outcome: Some(outcome) }).await?;
        if refused { to.shutdown().await } else { Ok(()) }
    };
    tokio::time::timeout(ANSWER_DEADLINE, answering).await?
}

pub async fn read<M: Message + Default>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<M> {
    let length = from.read_u32().await?;
    let mut body = Vec::new();
    read_body(from, length, &mut body).await?;
    Ok(M::decode(body.as_slice())?)
}

/// A frame of a session's bytes. An empty one keeps a quiet connection alive.
pub fn data(bytes: Bytes) -> Frame {
    framed(0, bytes)
}

/// The last frame.
pub fn end(reason: &Reason) -> Frame {
    framed(END, reason.public().encode_to_vec().into())
}

/// Reads a frame of bytes into `data`, or returns why the session ended.
pub async fn read_data(from: &mut (impl AsyncRead + Unpin), data: &mut Vec<u8>) -> io::Result<Option<Reason>> {
    let header = from.read_u32().await?;
    read_body(from, header & !END, data).await?;
    Ok(if header & END == 0 { None } else { Some(Reason::decode(data.as_slice())?) })
}

fn framed(flag: u32, body: Bytes) -> Frame {
    let mut header = BytesMut::with_capacity(4);
    header.put_u32(flag | body.len() as u32);
    Buf::chain(header.freeze(), body)
}

async fn read_body(from: &mut (impl AsyncRead + Unpin), length: u32, body: &mut Vec<u8>) -> io::Result<()> {
    if length as usize > MAX_BYTES {
        let message = format!("a frame of {length} bytes is over the limit of {MAX_BYTES}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    body.resize(length as usize, 0);
    from.read_exact(body).await.map(drop)
}

#[cfg(test)]
mod tests {
    use limen_schemas::wire::{Cause, Open};

    use super::*;

    #[tokio::test]
    async fn the_last_frame_tells_the_user_why_and_keeps_the_detail_back() {
        let reason = Reason::new(Cause::NotAllowed, "no").with_detail("deny.secret-project");
        let mut wire = Buf::chain(data("bytes".into()), end(&reason));
        let wire = wire.copy_to_bytes(wire.remaining());
        let (mut wire, mut bytes) = (wire.as_ref(), Vec::new());
        assert_eq!((read_data(&mut wire, &mut bytes).await.unwrap(), bytes.as_slice()), (None, &b"bytes"[..]));
        assert_eq!(read_data(&mut wire, &mut bytes).await.unwrap(), Some(Reason::new(Cause::NotAllowed, "no")));
    }

    #[tokio::test]
    async fn a_huge_length_is_refused_before_its_body_comes() {
        let error = read::<Open>(&mut &[0x7f, 0, 0, 0][..]).await.unwrap_err();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }
}
