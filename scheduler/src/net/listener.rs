//! One port for TLS and, from this machine, plain text. It stays open from one term to the next.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures::Stream;
use runyard_client::tunnel::AsyncStream;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::mpsc,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tonic::transport::server::Connected;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 0x16;
const NEEDS_TLS: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\nThis port needs TLS: use https://\n";

pub(crate) struct Listener(mpsc::Receiver<Box<dyn AsyncStream>>);

/// A connection that breaks when its term is over, so that the peer looks for the leader again.
pub(crate) struct Connection {
    stream: Box<dyn AsyncStream>,
    cut: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl Listener {
    pub fn start(listener: TcpListener, tls: TlsAcceptor, requires_tls: bool) -> Self {
        let (sender, receiver) = mpsc::channel(64);
        tokio::spawn(async move {
            loop {
                let accepted = tokio::select! {
                    accepted = listener.accept() => accepted,
                    () = sender.closed() => break,
                };
                let (stream, peer) = match accepted {
                    Ok(accepted) => accepted,
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(Duration::from_millis(200)).await;
                        continue;
                    }
                };
                let sender = sender.clone();
                let opening = open(stream, peer, tls.clone(), requires_tls);
                tokio::spawn(async move {
                    if let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_TIMEOUT, opening).await {
                        let _ = sender.send(stream).await;
                    }
                });
            }
        });
        Self(receiver)
    }

    pub fn connections(
        &mut self,
        cut: CancellationToken,
    ) -> impl Stream<Item = io::Result<Connection>> {
        futures::stream::poll_fn(move |context| {
            let stream = std::task::ready!(self.0.poll_recv(context));
            Poll::Ready(stream.map(|stream| {
                Ok(Connection {
                    stream,
                    cut: Box::pin(cut.clone().cancelled_owned()),
                })
            }))
        })
    }
}

async fn open(
    mut stream: TcpStream,
    peer: SocketAddr,
    tls: TlsAcceptor,
    requires_tls: bool,
) -> io::Result<Box<dyn AsyncStream>> {
    stream.set_nodelay(true)?;
    let mut first = [0];
    stream.peek(&mut first).await?;
    if first == [TLS_HANDSHAKE] {
        return Ok(Box::new(tls.accept(stream).await?));
    }
    if requires_tls && !peer.ip().to_canonical().is_loopback() {
        // Closing with the request unread would reset the connection, and lose the answer.
        let _ = stream.read(&mut [0; 4096]).await?;
        stream.write_all(NEEDS_TLS).await?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(Box::new(stream))
}

impl Connection {
    fn stream(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut dyn AsyncStream>> {
        match self.cut.as_mut().poll(context) {
            Poll::Ready(()) => Err(io::ErrorKind::ConnectionAborted.into()),
            Poll::Pending => Ok(Pin::new(&mut *self.stream)),
        }
    }
}

impl Connected for Connection {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_shutdown(context)
    }
}
