//! Accepts TCP connections and serves HTTP/1 on them, passing each request to the router.
//!
//! All connections share one thread with a single-threaded tokio runtime, so nothing that runs there may take long.
//! Handlers give their CPU-bound work to a `WorkerPool`.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::write_timeout::WriteTimeout;
use super::{Service, Stopper, routes};

/// The most connections that are open at once. Further clients wait in the operating system's listen backlog.
const MAX_CONNECTIONS: usize = 512;
/// The size of a connection's read buffer and of its write buffer. It also limits the size of a request's headers.
const BUFFER_BYTES: usize = 64 << 10;
/// The pause before `accept` is tried again after it has failed.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// An accepted connection.
struct Client {
    stream: TcpStream,
    /// This counts the connection against [`MAX_CONNECTIONS`] until it is dropped.
    permit: OwnedSemaphorePermit,
}

/// Starts the HTTP thread, which serves `listener` until `stopper` is used. Returns the address that it listens on.
pub(super) fn accept_in_background(
    listener: std::net::TcpListener,
    service: Service,
    stopper: Stopper,
) -> io::Result<SocketAddr> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(1)
        .build()?;
    let address = listener.local_addr()?;
    listener.set_nonblocking(true)?;
    // A tokio listener can only be made inside a runtime.
    let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
    std::thread::Builder::new()
        .name("ggmill-http".into())
        .spawn(move || runtime.block_on(accept_until_stopped(listener, Arc::new(service), stopper)))?;
    Ok(address)
}

/// Accepts clients until `stopper` is used, and then waits for the requests in progress to finish.
async fn accept_until_stopped(listener: TcpListener, service: Arc<Service>, stopper: Stopper) {
    let connection_limit = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let connections = GracefulShutdown::new();
    let mut stop_requested = pin!(stopper.0.notified());
    loop {
        let accepted = pin!(next_client(&listener, &connection_limit));
        match select(&mut stop_requested, accepted).await {
            Either::Left(_) => break,
            Either::Right((client, _)) => spawn_connection(client, Arc::clone(&service), &connections),
        }
    }
    drop(listener);
    connections.shutdown().await;
}

/// Waits until another connection is allowed, and then until a client connects.
async fn next_client(listener: &TcpListener, connection_limit: &Arc<Semaphore>) -> Client {
    let permit = Arc::clone(connection_limit)
        .acquire_owned()
        .await
        .expect("it is never closed");
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return Client { stream, permit },
            // An error such as "too many open files" goes away as other clients disconnect.
            Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
        }
    }
}

/// Spawns the task that serves one client's requests, and registers it with `connections` for a graceful shutdown.
fn spawn_connection(client: Client, service: Arc<Service>, connections: &GracefulShutdown) {
    let Client { stream, permit } = client;
    // TCP_NODELAY sends each streamed token at once. If it cannot be set, streams are only slower.
    let _ = stream.set_nodelay(true);
    let timeout = service.config.timeout;
    let handler = service_fn(move |request| routes::handle(Arc::clone(&service), request).map(Ok::<_, Infallible>));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(timeout)
        .max_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(WriteTimeout::new(stream, timeout)), handler);
    let connection = connections.watch(connection);
    tokio::spawn(async move {
        // An error only means that the connection has ended early, so there is nobody to report it to.
        let _ = connection.await;
        drop(permit);
    });
}
