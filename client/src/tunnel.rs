//! Carrying a stream of bytes in tunnel frames, both ways.

use bytes::BytesMut;
use futures::{Stream, StreamExt};
use runyard_proto::{TunnelFrame, TunnelOpening};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream},
    sync::{Semaphore, mpsc},
    task::JoinHandle,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use crate::Connection;

const WINDOW_BYTES: usize = 1 << 20;
const FRAME_BYTES: usize = 64 << 10;
/// A short exchange needs no acknowledgement at all.
const ACKNOWLEDGE_BYTES: usize = WINDOW_BYTES / 4;

pub trait AsyncStream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> AsyncStream for T {}

/// Frames for a call, or for its answer.
pub fn frames() -> (mpsc::Sender<TunnelFrame>, ReceiverStream<TunnelFrame>) {
    let (sender, receiver) = mpsc::channel(4);
    (sender, ReceiverStream::new(receiver))
}

/// Both ends of a tunnel within one process.
pub fn pipe() -> (DuplexStream, DuplexStream) {
    tokio::io::duplex(FRAME_BYTES)
}

/// Returns once both ways have ended, or one end has gone. A refusal is NOT_FOUND. `opening` goes with the first data,
/// or alone if there is none yet.
pub async fn splice(
    stream: impl AsyncRead + AsyncWrite,
    opening: Option<TunnelOpening>,
    mut incoming: impl Stream<Item = Result<TunnelFrame, Status>> + Unpin,
    outgoing: &mpsc::Sender<TunnelFrame>,
) -> Result<(), Status> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let credit = Semaphore::new(WINDOW_BYTES);
    let room = Semaphore::new(WINDOW_BYTES);
    // `room` bounds this channel.
    let (arrive, mut arrived) = mpsc::unbounded_channel();
    let send = send_frames(&mut reader, opening, &credit, outgoing);
    let receive = async {
        let arrive = arrive;
        while let Some(frame) = incoming.next().await.transpose()? {
            if !frame.refusal.is_empty() {
                return Err(Status::new(Code::NotFound, frame.refusal));
            }
            credit.add_permits((frame.acknowledged as usize).min(WINDOW_BYTES));
            let overrun =
                |_| Status::resource_exhausted("the tunnel was sent more than it had acknowledged");
            room.try_acquire_many(frame.data.len() as u32)
                .map_err(overrun)?
                .forget();
            let _ = arrive.send(frame);
        }
        Ok(())
    };
    let deliver = deliver_frames(&mut arrived, &mut writer, &room, outgoing);

    let mut send = std::pin::pin!(send);
    let mut receive = std::pin::pin!(receive);
    let mut deliver = std::pin::pin!(deliver);
    let mut is_sent = false;
    let mut is_received = false;
    let mut is_delivered = false;
    while !(is_delivered && (is_sent || is_received)) {
        tokio::select! {
            biased;
            received = &mut receive, if !is_received => {
                received?;
                is_received = true;
            }
            still_listens = &mut deliver, if !is_delivered => {
                is_delivered = true;
                // An answer that came before the whole request was taken must still get out.
                is_sent |= !still_listens && is_received;
            }
            () = &mut send, if !is_sent => is_sent = true,
        }
    }
    Ok(())
}

/// Reads the stream into frames, no faster than `credit` allows.
async fn send_frames(
    reader: &mut (impl AsyncRead + Unpin),
    mut opening: Option<TunnelOpening>,
    credit: &Semaphore,
    outgoing: &mpsc::Sender<TunnelFrame>,
) {
    let mut buffer = BytesMut::new();
    loop {
        buffer.reserve(FRAME_BYTES / 4);
        let mut limited = (&mut *reader).take(FRAME_BYTES as u64);
        let read = tokio::select! {
            biased;
            read = limited.read_buf(&mut buffer) => Some(read.unwrap_or(0)),
            () = async {}, if opening.is_some() => None,
        };
        if let Ok(permits) = credit.acquire_many(buffer.len() as u32).await {
            permits.forget();
        }
        let end = read == Some(0);
        let frame = TunnelFrame {
            open: opening.take(),
            data: buffer.split().freeze(),
            end,
            ..TunnelFrame::default()
        };
        if outgoing.send(frame).await.is_err() || end {
            return;
        }
    }
}

/// Writes the frames that arrive to the stream, and acknowledges them. Returns whether the other side has only
/// finished sending, and still listens.
async fn deliver_frames(
    arrived: &mut mpsc::UnboundedReceiver<TunnelFrame>,
    writer: &mut (impl AsyncWrite + Unpin),
    room: &Semaphore,
    outgoing: &mpsc::Sender<TunnelFrame>,
) -> bool {
    let mut unacknowledged = 0;
    while let Some(TunnelFrame { data, end, .. }) = arrived.recv().await {
        if writer.write_all(&data).await.is_err() || writer.flush().await.is_err() {
            return false;
        }
        if end {
            return writer.shutdown().await.is_ok();
        }
        room.add_permits(data.len());
        unacknowledged += data.len();
        if unacknowledged >= ACKNOWLEDGE_BYTES {
            let frame = TunnelFrame {
                acknowledged: unacknowledged as u32,
                ..TunnelFrame::default()
            };
            unacknowledged = 0;
            let _ = outgoing.send(frame).await;
        }
    }
    false
}

impl Connection {
    /// The task says why the stream has ended.
    pub async fn tunnel(
        &self,
        open: TunnelOpening,
    ) -> Result<(DuplexStream, JoinHandle<Result<(), Status>>), Status> {
        let (outgoing, request) = frames();
        let (own, theirs) = pipe();
        let first = TunnelFrame {
            open: Some(open),
            ..TunnelFrame::default()
        };
        let _ = outgoing.send(first).await;
        let incoming = self.tunnels().open_tunnel(request).await?.into_inner();
        let task = tokio::spawn(async move { splice(own, None, incoming, &outgoing).await });
        Ok((theirs, task))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two streams that are joined by frames.
    fn joined() -> (DuplexStream, DuplexStream) {
        let (to_b, from_a) = frames();
        let (to_a, from_b) = frames();
        let end = |incoming: ReceiverStream<_>, outgoing| {
            let (own, theirs) = pipe();
            tokio::spawn(async move { splice(own, None, incoming.map(Ok), &outgoing).await });
            theirs
        };
        (end(from_b, to_b), end(from_a, to_a))
    }

    #[tokio::test]
    async fn many_windows_of_data_arrive_whole_and_each_way_ends_by_itself() {
        let (mut near, mut far) = joined();
        let sent = (0..5 * WINDOW_BYTES)
            .map(|at| (at % 251) as u8)
            .collect::<Vec<_>>();
        let ask = async {
            near.write_all(&sent).await.unwrap();
            near.shutdown().await.unwrap();
            let mut answer = Vec::new();
            near.read_to_end(&mut answer).await.map(|_| answer).unwrap()
        };
        let echo = async move {
            let mut all = Vec::new();
            far.read_to_end(&mut all).await.unwrap();
            far.write_all(&all).await.unwrap();
        };
        assert!(tokio::join!(ask, echo).0 == sent);
    }

    #[tokio::test]
    async fn a_writer_hears_that_its_reader_has_gone() {
        let (mut near, far) = joined();
        drop(far);
        assert!(near.write_all(&vec![0; 3 * WINDOW_BYTES]).await.is_err());
    }

    #[tokio::test]
    async fn a_peer_that_ignores_the_window_is_cut_off() {
        let flood = futures::stream::repeat(Ok(TunnelFrame {
            data: vec![0; FRAME_BYTES].into(),
            ..Default::default()
        }));
        let (own, _unread) = pipe();
        let (outgoing, _frames) = frames();
        let refusal = splice(own, None, flood, &outgoing).await.unwrap_err();
        assert_eq!(refusal.code(), Code::ResourceExhausted);
    }
}
