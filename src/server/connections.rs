//! Accepts connections, on a thread of their own.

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

/// Further clients wait in the system's backlog.
const MAX_CONNECTIONS: usize = 512;
/// Of each connection's buffers for reading and for writing. It is also the limit on a request's head.
const BUFFER_BYTES: usize = 64 << 10;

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
    let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
    let thread = std::thread::Builder::new().name("ggmill-http".into());
    thread.spawn(move || runtime.block_on(accept(listener, Arc::new(service), stopper)))?;
    Ok(address)
}

async fn next_client(listener: &TcpListener, places: &Arc<Semaphore>) -> (TcpStream, OwnedSemaphorePermit) {
    let place = Arc::clone(places).acquire_owned().await.expect("it is never closed");
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return (stream, place),
            // Such as too many open files, which passes as other clients leave.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn accept(listener: TcpListener, service: Arc<Service>, stopper: Stopper) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let connections = GracefulShutdown::new();
    let mut stopped = pin!(stopper.0.notified());
    while let Either::Right(((stream, place), _)) = select(&mut stopped, pin!(next_client(&listener, &places))).await {
        // Each token is sent as it comes.
        let _only_slower = stream.set_nodelay(true);
        let timeout = service.config.timeout;
        let service = Arc::clone(&service);
        let answer = service_fn(move |request| routes::answer(Arc::clone(&service), request).map(Ok::<_, Infallible>));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(timeout)
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(TokioIo::new(WriteTimeout::new(stream, timeout)), answer);
        tokio::spawn(connections.watch(connection).map(|_hung_up_or_done| drop(place)));
    }
    drop(listener);
    connections.shutdown().await;
}
