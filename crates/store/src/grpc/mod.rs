//! The store behind etcd's gRPC services.

mod auth;
mod cluster;
mod kv;
mod lease;
mod listener;
mod maintenance;
mod tls;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use coracle_etcd_api::cluster_server::ClusterServer;
use coracle_etcd_api::kv_server::KvServer;
use coracle_etcd_api::lease_server::LeaseServer;
use coracle_etcd_api::maintenance_server::MaintenanceServer;
use coracle_etcd_api::watch_server::{Watch, WatchServer};
use coracle_etcd_api::{WatchRequest, WatchResponse};
use futures::{Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};

use self::listener::Connection;
pub use self::listener::Listener;
pub use self::tls::{MutualTls, TlsError};
use crate::error::{Error, ServeError};
use crate::store::Store;
use crate::validate::MAX_MESSAGE_BYTES;
use crate::watch;

/// Above etcd's limit, so that a request somewhat past that gets etcd's error and not the transport's.
const DECODED_BYTES: usize = 4 * MAX_MESSAGE_BYTES;
/// How long requests in flight get at shutdown.
const GRACE: Duration = Duration::from_secs(1);
/// A peer that is silent for this long is pinged, and dropped with its watches if it does not answer in time.
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(20);

type Answer<T> = Result<Response<T>, Status>;
type Responses<T> = ReceiverStream<Result<T, Status>>;

#[derive(Clone)]
struct Service {
    store: Store,
    advertised: Arc<[String]>,
    stopping: CancellationToken,
}

impl Store {
    /// As `serve`, on a unix socket.
    pub async fn serve_unix(&self, listener: UnixListener, shutdown: CancellationToken) -> Result<(), ServeError> {
        self.serve(Listener::Unix(listener), &[], shutdown).await
    }

    /// As `serve`. There is no encryption and no authentication: whoever can connect has all the data.
    pub async fn serve_tcp(&self, listener: TcpListener, shutdown: CancellationToken) -> Result<(), ServeError> {
        self.serve(Listener::Tcp(listener), &[], shutdown).await
    }

    /// Serves until `shutdown` is cancelled or the store closes. Open watches are ended, not waited for.
    ///
    /// The member list names the `advertised` URLs, or without any the one by which each client came.
    pub async fn serve(
        &self,
        listener: Listener,
        advertised: &[String],
        shutdown: CancellationToken,
    ) -> Result<(), ServeError> {
        // The kernel tells of a local peer's end, so an idle store on a unix socket wakes nobody.
        let pings = (!matches!(listener, Listener::Unix(_))).then_some(PING_INTERVAL);
        let server = Server::builder().http2_keepalive_interval(pings).http2_keepalive_timeout(Some(PING_TIMEOUT));
        match listener {
            Listener::Unix(unix) => self.serve_each(server, listener::unix(unix), advertised, shutdown).await,
            Listener::Tcp(tcp) => self.serve_each(server, listener::tcp(tcp), advertised, shutdown).await,
            Listener::Tls(tcp, tls) => self.serve_each(server, listener::tls(tcp, tls), advertised, shutdown).await,
        }
    }

    async fn serve_each<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        &self,
        mut server: Server,
        connections: impl Stream<Item = Connection<S>>,
        advertised: &[String],
        shutdown: CancellationToken,
    ) -> Result<(), ServeError> {
        let stopping = self.closing().child_token();
        let _stop_when_dropped = stopping.clone().drop_guard();
        let service = Service { store: self.clone(), advertised: advertised.into(), stopping: stopping.clone() };
        let server = server
            .add_service(KvServer::new(service.clone()).max_decoding_message_size(DECODED_BYTES))
            .add_service(WatchServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(LeaseServer::new(service.clone()))
            .add_service(ClusterServer::new(service.clone()))
            .add_service(auth::NoAuth)
            .add_service(MaintenanceServer::new(service))
            .serve_with_incoming_shutdown(connections.map(Ok::<_, io::Error>), stopping.cancelled());
        let stopped = async {
            shutdown.run_until_cancelled(stopping.cancelled()).await;
            stopping.cancel();
            tokio::time::sleep(GRACE).await;
        };
        tokio::select! {
            outcome = server => outcome?,
            () = stopped => {}
        }
        if self.writer_crashed() { Err(ServeError::WriterCrashed) } else { Ok(()) }
    }
}

impl Service {
    /// Runs a streaming call until it ends, its client goes away or the server stops.
    fn stream<T, F>(&self, run: impl FnOnce(mpsc::Sender<Result<T, Status>>) -> F) -> Response<Responses<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        // Room for one, so that a client that stops reading holds little memory.
        let (sender, receiver) = mpsc::channel(1);
        let (call, stopping) = (run(sender.clone()), self.stopping.clone());
        tokio::spawn(async move {
            let outcome = tokio::select! {
                outcome = call => outcome,
                () = sender.closed() => Ok(()),
                () = stopping.cancelled() => Err(Error::Stopped.into()),
            };
            if let Err(status) = outcome {
                let _ = sender.send(Err(status)).await;
            }
        });
        Response::new(ReceiverStream::new(receiver))
    }
}

#[tonic::async_trait]
impl Watch for Service {
    type WatchStream = Responses<WatchResponse>;

    async fn watch(&self, request: Request<Streaming<WatchRequest>>) -> Answer<Self::WatchStream> {
        Ok(self.stream(|responses| watch::serve(self.store.clone(), request.into_inner(), responses)))
    }
}
