//! The few calls that we make to containerd. Field numbers are those of its API and of the CRI.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use http::uri::PathAndQuery;
use prost::Message;
use rustix::process::Signal;
use tonic::client::Grpc;
use tonic::metadata::MetadataValue;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use tonic_prost::ProstCodec;

use crate::error::Error;
use crate::{CONTAINERD_NAMESPACE, CONTAINERD_SOCKET};

const PINNED_LABEL: &str = "io.cri-containerd.pinned";
const PINNED: &str = "pinned";
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// containerd itself gives up on a pull that stalls.
const PULL_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
const MAX_REPLY_BYTES: usize = 16 << 20;

#[derive(Clone, PartialEq, Message)]
pub struct Image {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(btree_map = "string, string", tag = "2")]
    labels: BTreeMap<String, String>,
    /// An encoded descriptor. An update must carry one, also when it changes only a label.
    #[prost(bytes = "vec", tag = "3")]
    target: Vec<u8>,
}

impl Image {
    pub fn is_pinned(&self) -> bool {
        self.labels.get(PINNED_LABEL).is_some_and(|value| value == PINNED)
    }
}

#[derive(Clone, PartialEq, Message)]
struct ListImagesResponse {
    #[prost(message, repeated, tag = "1")]
    images: Vec<Image>,
}

#[derive(Clone, PartialEq, Message)]
struct UpdateImageRequest {
    #[prost(message, optional, tag = "1")]
    image: Option<Image>,
    #[prost(message, optional, tag = "2")]
    update_mask: Option<FieldMask>,
}

#[derive(Clone, PartialEq, Message)]
struct FieldMask {
    #[prost(string, repeated, tag = "1")]
    paths: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
struct KillRequest {
    #[prost(string, tag = "1")]
    container_id: String,
    #[prost(uint32, tag = "3")]
    signal: u32,
}

/// The CRI's requests to pull an image and for its status, and its reply to the second, all begin like this.
#[derive(Clone, PartialEq, Message)]
struct AboutImage {
    #[prost(message, optional, tag = "1")]
    image: Option<Reference>,
}

/// A name or an id.
#[derive(Clone, PartialEq, Message)]
struct Reference {
    #[prost(string, tag = "1")]
    text: String,
}

#[derive(Clone)]
pub struct Client(Grpc<Channel>);

impl Client {
    /// Fails until the CRI plugin serves, which is later than the socket appears.
    pub async fn connect() -> Result<Self, Error> {
        Self::connect_for(CALL_TIMEOUT).await
    }

    /// The image's id. It is pulled as a pod's would be, unless it is there.
    pub async fn pull(name: &str) -> Result<String, String> {
        let mut client = Self::connect_for(PULL_TIMEOUT).await.map_err(|error| error.to_string())?;
        let request = AboutImage { image: Some(Reference { text: name.to_owned() }) };
        let found = client.exchange("/runtime.v1.ImageService/ImageStatus", request.clone()).await;
        let id = match found {
            Ok(AboutImage { image: Some(id) }) => Ok(id),
            _ => client.exchange("/runtime.v1.ImageService/PullImage", request).await,
        };
        id.map(|id: Reference| id.text).map_err(|status| status.message().to_owned())
    }

    pub async fn connect_for(timeout: Duration) -> Result<Self, Error> {
        Self::connect_to(Path::new(CONTAINERD_SOCKET), timeout).await
    }

    pub async fn connect_to(socket: &Path, timeout: Duration) -> Result<Self, Error> {
        let failed = |cause| Error::Containerd(format!("cannot connect to {}: {cause}", socket.display()));
        let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display())).map_err(failed)?;
        let channel = endpoint.timeout(timeout).connect().await.map_err(failed)?;
        let mut client = Self(Grpc::new(channel).max_decoding_message_size(MAX_REPLY_BYTES));
        client.call::<(), ()>("/runtime.v1.RuntimeService/Version", ()).await?;
        Ok(client)
    }

    pub async fn images(&mut self) -> Result<Vec<Image>, Error> {
        let reply: ListImagesResponse = self.call("/containerd.services.images.v1.Images/List", ()).await?;
        Ok(reply.images)
    }

    /// The kubelet never collects a pinned image.
    pub async fn set_pinned(&mut self, mut image: Image, pinned: bool) -> Result<(), Error> {
        image.labels = pinned.then(|| (PINNED_LABEL.to_owned(), PINNED.to_owned())).into_iter().collect();
        let update_mask = Some(FieldMask { paths: vec![format!("labels.{PINNED_LABEL}")] });
        let request = UpdateImageRequest { image: Some(image), update_mask };
        self.call("/containerd.services.images.v1.Images/Update", request).await
    }

    /// False if the container has no process.
    pub async fn kill(&mut self, container: &str) -> Result<bool, Error> {
        const METHOD: &str = "/containerd.services.tasks.v1.Tasks/Kill";
        let request = KillRequest { container_id: container.to_owned(), signal: Signal::KILL.as_raw().unsigned_abs() };
        match self.exchange(METHOD, request).await {
            Ok(()) => Ok(true),
            Err(status) if status.code() == Code::NotFound => Ok(false),
            Err(status) => Err(refusal(METHOD, &status)),
        }
    }

    pub async fn call<Request, Reply>(&mut self, method: &'static str, message: Request) -> Result<Reply, Error>
    where
        Request: Message + 'static,
        Reply: Message + Default + 'static,
    {
        self.exchange(method, message).await.map_err(|status| refusal(method, &status))
    }

    async fn exchange<Request, Reply>(&mut self, method: &'static str, message: Request) -> Result<Reply, Status>
    where
        Request: Message + 'static,
        Reply: Message + Default + 'static,
    {
        let mut request = tonic::Request::new(message);
        request.metadata_mut().insert("containerd-namespace", MetadataValue::from_static(CONTAINERD_NAMESPACE));
        self.0.ready().await.map_err(|cause| Status::unavailable(cause.to_string()))?;
        let reply = self.0.unary(request, PathAndQuery::from_static(method), ProstCodec::default()).await;
        Ok(reply?.into_inner())
    }
}

fn refusal(method: &str, status: &Status) -> Error {
    Error::Containerd(format!("{method}: {}", status.message()))
}
