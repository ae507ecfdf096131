//! A wrapper around each client's TCP stream that fails a write if the client does not read its response.
//!
//! Without it, such a client could hold a slot and memory for ever, and keep a graceful shutdown from finishing.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

/// Each time that a client reads this many bytes, its writes may block for one more second. A timeout that any progress
/// reset would never catch a client that reads a few bytes at a time.
const MIN_BYTES_PER_SECOND: f64 = 65536.0;

/// A TCP stream with an allowance of time for blocked writes. Blocking uses the allowance up, and each byte that is
/// written restores a little. Once it is spent, a write fails with `TimedOut`. Reads pass straight through.
pub(super) struct WriteTimeout {
    stream: TcpStream,
    /// The allowance at the start, and the most that it can grow back to.
    timeout: Duration,
    /// What is left of the allowance, not counting a write that is blocked at present.
    time_left: Duration,
    /// While a write is blocked, this timer fires when the allowance is spent.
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
            // The socket's buffer is full. The task is woken when either the socket or the timer is ready.
            let timer = this.timer.get_or_insert_with(|| Box::pin(sleep(this.time_left)));
            ready!(timer.as_mut().poll(context));
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        };
        if let Some(timer) = this.timer.take() {
            // The time that this write was blocked comes off the allowance.
            this.time_left = timer.deadline().saturating_duration_since(Instant::now());
        }
        let earned = Duration::from_secs_f64(written as f64 / MIN_BYTES_PER_SECOND);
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
