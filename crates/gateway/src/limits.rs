use std::time::Duration;

/// What callers may cost before they have shown who they are.
#[derive(Clone, Debug)]
pub struct Limits {
    pub handshake_timeout: Duration,
    /// For a request's head to arrive, counted from the handshake or the previous response.
    pub header_timeout: Duration,
    pub header_bytes: u32,
    /// For a body on its way to kube-apiserver. Each byte that arrives adds a millisecond.
    pub body_timeout: Duration,
    /// Connections that have shown no credential. One more evicts an old one.
    pub unproven_connections: usize,
    /// Running on all of those together. One more evicts the connection that has most.
    pub unproven_requests: usize,
    /// How long a request waits for kube-apiserver to be ready.
    pub hold_time: Duration,
    /// How many may wait so: this many with a certificate, and as many without.
    pub held_requests: usize,
}

impl Default for Limits {
    fn default() -> Self {
        // A flood must leave descriptors for everything else in the process.
        let open_files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        Self {
            handshake_timeout: Duration::from_secs(10),
            header_timeout: Duration::from_secs(32),
            header_bytes: 128 << 10,
            body_timeout: Duration::from_secs(32),
            unproven_connections: (open_files.unwrap_or(u64::MAX) / 4).min(1024) as usize,
            unproven_requests: 2048,
            hold_time: Duration::from_secs(5),
            held_requests: 1024,
        }
    }
}
