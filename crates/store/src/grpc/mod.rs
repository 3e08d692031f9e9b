//! The store behind etcd's gRPC services.

mod kv;
mod lease;
mod maintenance;

use std::io;
use std::time::Duration;

use coracle_etcd_api::kv_server::KvServer;
use coracle_etcd_api::lease_server::LeaseServer;
use coracle_etcd_api::maintenance_server::MaintenanceServer;
use coracle_etcd_api::watch_server::{Watch, WatchServer};
use coracle_etcd_api::{WatchRequest, WatchResponse};
use futures::{Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, TcpListenerStream, UnixListenerStream};
use tokio_util::sync::CancellationToken;
use tonic::transport::Server;
use tonic::transport::server::Connected;
use tonic::{Request, Response, Status, Streaming};

use crate::error::{Error, ServeError};
use crate::store::Store;
use crate::validate::MAX_MESSAGE_BYTES;
use crate::watch;

/// Above etcd's limit, so that a request somewhat past that gets etcd's error and not the transport's.
const DECODED_BYTES: usize = 4 * MAX_MESSAGE_BYTES;
/// How long requests in flight get at shutdown.
const GRACE: Duration = Duration::from_secs(1);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

type Answer<T> = Result<Response<T>, Status>;
type Responses<T> = ReceiverStream<Result<T, Status>>;

#[derive(Clone)]
struct Service {
    store: Store,
    stopping: CancellationToken,
}

impl Store {
    /// Serves until `shutdown` is cancelled or the store closes. Open watches are ended, not waited for.
    pub async fn serve_unix(&self, listener: UnixListener, shutdown: CancellationToken) -> Result<(), ServeError> {
        self.serve(UnixListenerStream::new(listener), shutdown).await
    }

    /// As `serve_unix`. There is no encryption and no authentication: whoever can connect has all the data.
    pub async fn serve_tcp(&self, listener: TcpListener, shutdown: CancellationToken) -> Result<(), ServeError> {
        let connections = TcpListenerStream::new(listener).map(|accepted| {
            let connection = accepted?;
            connection.set_nodelay(true)?;
            Ok(connection)
        });
        self.serve(connections, shutdown).await
    }

    async fn serve<C>(
        &self,
        connections: impl Stream<Item = io::Result<C>>,
        shutdown: CancellationToken,
    ) -> Result<(), ServeError>
    where
        C: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
    {
        let connections = connections.filter_map(|accepted| async {
            if let Err(error) = &accepted {
                // Running out of descriptors passes, and must neither end the server nor spin it.
                tracing::warn!(%error, "the datastore cannot accept a connection");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
            accepted.ok().map(Ok::<_, io::Error>)
        });
        let stopping = self.closing().child_token();
        let _stop_when_dropped = stopping.clone().drop_guard();
        let service = Service { store: self.clone(), stopping: stopping.clone() };
        let server = Server::builder()
            .add_service(KvServer::new(service.clone()).max_decoding_message_size(DECODED_BYTES))
            .add_service(WatchServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(LeaseServer::new(service.clone()))
            .add_service(MaintenanceServer::new(service))
            .serve_with_incoming_shutdown(connections, stopping.cancelled());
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
