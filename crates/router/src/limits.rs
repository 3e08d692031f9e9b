//! Every time-out and limit of the router.

use std::time::Duration;

/// From accepting a connection to the end of its TLS handshake, or without TLS to its first bytes.
pub const HANDSHAKE: Duration = Duration::from_secs(10);
/// From then to the end of its first request's headers.
pub const FIRST_REQUEST: Duration = Duration::from_secs(20);
/// From the end of one answer to the end of the next request's headers. Longer than load balancers commonly wait.
pub const IDLE: Duration = Duration::from_secs(90);
/// For an endpoint to accept a connection, or to acknowledge an idempotent request. One lost packet fits in.
pub const CONNECT: Duration = Duration::from_secs(2);
/// For it to acknowledge any other request, or what is sent over HTTP/2. After that it counts as vanished.
pub const VANISHED: Duration = Duration::from_secs(8);
/// From the end of a request to the start of its answer, unless the route says otherwise.
pub const ANSWER: Duration = Duration::from_secs(300);
/// How long a connection with a body or a WebSocket under way may carry nothing, unless the route says otherwise.
pub const SILENCE: Duration = Duration::from_secs(3600);
/// How long an unused connection to an endpoint is kept.
pub const KEPT: Duration = Duration::from_secs(30);
/// How long an endpoint that could not be reached comes last.
pub const SHUNNED: Duration = Duration::from_secs(3);
/// How long a request that reached none of its endpoints waits for news of another.
pub const NEW_ENDPOINT: Duration = Duration::from_secs(1);
/// For cluster DNS to answer about an ExternalName.
pub const LOOKUP: Duration = Duration::from_secs(5);
/// How long a router that was replaced goes on with the requests and WebSockets that it has.
pub const DRAIN: Duration = Duration::from_secs(300);

/// Of one request or answer.
pub const HEADER_BYTES: usize = 64 << 10;
/// Of one HTTP/1.1 request or answer.
pub const HEADERS: usize = 100;
/// At once on one HTTP/2 connection.
pub const STREAMS: u32 = 250;
/// From callers, at once. Once three quarters are taken, an address that has a sixteenth gets no more.
pub const CONNECTIONS: usize = 32_768;
/// Under way at once, and shared out like [`CONNECTIONS`].
pub const REQUESTS: usize = 16_384;
/// Unused connections to one HTTP/1.1 endpoint.
pub const KEPT_CONNECTIONS: usize = 512;
/// How often a request is tried while it is not delivered.
pub const TRIES: usize = 8;
/// How often an idempotent request is repeated after it may have been delivered, since it may be what broke the pod.
pub const REPEATS: usize = 2;
/// How many of these routers one request may pass.
pub const HOPS: usize = 4;
