//! Ends a connection whose client does not take its response, so that it holds no slot, memory or shutdown for ever.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

/// Taking this many bytes earns a client another second, so one that only trickles runs out of time too.
const BYTES_PER_SECOND: f64 = 65536.0;

pub(super) struct WriteTimeout {
    stream: TcpStream,
    timeout: Duration,
    /// How much longer writes may block.
    time_left: Duration,
    /// This runs while a write is blocked.
    timer: Option<Pin<Box<Sleep>>>,
}

impl WriteTimeout {
    pub fn new(stream: TcpStream, timeout: Duration) -> Self {
        Self {
            stream,
            timeout,
            time_left: timeout,
            timer: None,
        }
    }
}

impl AsyncRead for WriteTimeout {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for WriteTimeout {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let Poll::Ready(written) = Pin::new(&mut this.stream).poll_write(context, bytes)? else {
            let timer = this.timer.get_or_insert_with(|| Box::pin(sleep(this.time_left)));
            ready!(timer.as_mut().poll(context));
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        };
        if let Some(timer) = this.timer.take() {
            this.time_left = timer.deadline().saturating_duration_since(Instant::now());
        }
        let earned = Duration::from_secs_f64(written as f64 / BYTES_PER_SECOND);
        this.time_left = (this.time_left + earned).min(this.timeout);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
