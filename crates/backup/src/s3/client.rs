//! Signed requests to one bucket. A signed URL is a credential, so none reaches an error.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use coracle_config::{BucketLookup, S3};
use md5::{Digest, Md5};
use reqwest::header::{ETAG, RANGE};
use reqwest::{Certificate, Method, Proxy, StatusCode, redirect};
use rusty_s3::{Credentials, UrlStyle};
use url::Url;

use crate::Error;

const ATTEMPTS: u32 = 3;
/// Outlasts all attempts of a request, and a clock that is somewhat behind.
pub(super) const VALIDITY: Duration = Duration::from_hours(1);
const LARGEST_ANSWER: usize = 16 << 20;

pub(super) struct Client {
    pub bucket: rusty_s3::Bucket,
    pub credentials: Credentials,
    http: reqwest::Client,
}

pub(super) struct Answer {
    pub status: StatusCode,
    pub etag: String,
    pub body: Bytes,
}

pub(super) enum Request {
    Get,
    /// From the first offset up to the second.
    GetPart(u64, u64),
    Put(Bytes),
    Post(Bytes),
    Delete,
}

fn settings_error(text: impl Into<String>) -> Error {
    Error::Settings(text.into())
}

/// Checks all that can be checked without a file or the network.
pub(super) fn address(settings: &S3) -> Result<(rusty_s3::Bucket, Credentials), Error> {
    let name = settings.bucket.as_deref().ok_or(settings_error("--etcd-s3-bucket is missing; name the bucket"))?;
    if name.starts_with('.') || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) {
        return Err(settings_error("--etcd-s3-bucket takes only the bucket's name; a path goes in --etcd-s3-folder"));
    }
    if settings.folder.split('/').any(|part| part == "." || part == "..") {
        return Err(settings_error("--etcd-s3-folder cannot hold '.' or '..'; name the folder from the top"));
    }
    let (Some(key), Some(secret)) = (&settings.access_key, &settings.secret_key) else {
        return Err(settings_error(
            "S3 needs --etcd-s3-access-key and --etcd-s3-secret-key, or AWS_ACCESS_KEY_ID and \
             AWS_SECRET_ACCESS_KEY; a machine's own role is not used",
        ));
    };
    let credentials = match &settings.session_token {
        Some(token) => Credentials::new_with_token(key.expose(), secret.expose(), token.expose()),
        None => Credentials::new(key.expose(), secret.expose()),
    };
    let (region, scheme) = (&settings.region, if settings.insecure { "http" } else { "https" });
    if !region.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
        return Err(settings_error("--etcd-s3-region is not a region's name, such as eu-west-1"));
    }
    let endpoint = match settings.endpoint.as_str() {
        // Newer regions do not answer at the general name.
        "s3.amazonaws.com" => format!("{scheme}://s3.{region}.amazonaws.com"),
        url if url.contains("://") => url.to_owned(),
        host => format!("{scheme}://{host}"),
    };
    let unusable = || settings_error("--etcd-s3-endpoint must be HOST or HOST:PORT, without a bucket or a password");
    let is_bare = |url: &Url| url.path() == "/" && url.query().is_none() && !url.authority().contains('@');
    let endpoint = Url::parse(&endpoint).ok().filter(is_bare).ok_or_else(unusable)?;
    let by_name = match settings.lookup {
        BucketLookup::Dns => true,
        BucketLookup::Path => false,
        // A dot would not match the endpoint's certificate.
        BucketLookup::Auto => {
            let prefers_it = |host: &str| host.ends_with(".amazonaws.com") || host.ends_with(".aliyuncs.com");
            endpoint.domain().is_some_and(prefers_it) && !name.contains('.')
        }
    };
    if by_name && endpoint.domain().is_none() {
        return Err(settings_error("--etcd-s3-bucket-lookup-type dns needs an endpoint with a name; use path"));
    }
    let style = if by_name { UrlStyle::VirtualHost } else { UrlStyle::Path };
    let bucket = rusty_s3::Bucket::new(endpoint, style, name.to_owned(), region.clone()).map_err(|_| unusable())?;
    Ok((bucket, credentials))
}

/// k3s takes a file or base64 on the command line, and PEM from its Secret.
fn authorities(given: &str) -> Result<Vec<Certificate>, Error> {
    let is_pem = |bytes: &Vec<u8>| bytes.windows(10).any(|part| part == b"-----BEGIN");
    let inline = Some(given.as_bytes().to_vec()).filter(is_pem).or(STANDARD.decode(given).ok().filter(is_pem));
    let unusable = |cause: String| settings_error(format!("--etcd-s3-endpoint-ca: {cause}"));
    let pem = match inline {
        Some(pem) => pem,
        None => coracle_config::read_text(given.as_ref())
            .map_err(|error| unusable(format!("cannot read {given}: {error}")))?
            .into(),
    };
    let found = Certificate::from_pem_bundle(&pem).ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| unusable("it holds no certificate; give the CA as PEM".into()))
}

impl Client {
    pub fn new(settings: &S3) -> Result<Self, Error> {
        let (bucket, credentials) = address(settings)?;
        let mut http = reqwest::Client::builder()
            .redirect(redirect::Policy::none())
            .connect_timeout(Duration::from_secs(20))
            .timeout(settings.timeout)
            .tls_danger_accept_invalid_certs(settings.skip_verify);
        if let Some(ca) = &settings.ca {
            http = http.tls_certs_only(authorities(ca)?);
        }
        if let Some(proxy) = &settings.proxy {
            let unusable = |_| settings_error("--etcd-s3-proxy must look like http://HOST:PORT");
            http = http.proxy(Proxy::all(proxy.expose()).map_err(unusable)?);
        }
        let http = http.build().map_err(|error| Error::S3(format!("cannot prepare for S3: {}", cause(error))))?;
        Ok(Self { bucket, credentials, http })
    }

    /// `doing` reads after "cannot".
    pub async fn send(&self, doing: &str, url: Url, request: Request) -> Result<Answer, Error> {
        let mut attempt = 1;
        loop {
            let (failure, may_pass) = match self.once(url.clone(), &request).await {
                Ok(answer) => {
                    // The end of an upload can fail after its status has been sent.
                    let failed_late = matches!(request, Request::Post(_)) && element(&answer.body, "Code").is_some();
                    if answer.status.is_success() && !failed_late {
                        return Ok(answer);
                    }
                    let is_busy = answer.status.is_server_error() || answer.status == StatusCode::TOO_MANY_REQUESTS;
                    (refusal(&answer), is_busy || failed_late)
                }
                Err(failure) => (failure, true),
            };
            if !may_pass || attempt == ATTEMPTS {
                return Err(Error::S3(format!("cannot {doing} at {}: {failure}", self.bucket.base_url())));
            }
            tokio::time::sleep(Duration::from_millis(250) * attempt * attempt).await;
            attempt += 1;
        }
    }

    async fn once(&self, url: Url, request: &Request) -> Result<Answer, String> {
        let with_body = |method, url, body: &Bytes| {
            // The store checks the bytes against it, and a bucket with object locks insists on it.
            let digest = STANDARD.encode(Md5::digest(body));
            let request = self.http.request(method, url).header("content-md5", digest);
            request.header("content-length", body.len()).body(body.clone())
        };
        let request = match request {
            Request::Get => self.http.get(url),
            Request::GetPart(from, to) => self.http.get(url).header(RANGE, format!("bytes={from}-{}", to - 1)),
            Request::Put(body) => with_body(Method::PUT, url, body),
            Request::Post(body) => with_body(Method::POST, url, body),
            Request::Delete => self.http.delete(url),
        };
        let mut response = request.send().await.map_err(cause)?;
        let etag = response.headers().get(ETAG).and_then(|tag| tag.to_str().ok()).unwrap_or_default().to_owned();
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(cause)? {
            body.extend_from_slice(&chunk);
            if body.len() > LARGEST_ANSWER {
                return Err("the answer is larger than was asked for; check that this is an S3 endpoint".into());
            }
        }
        Ok(Answer { status: response.status(), etag, body: body.into() })
    }
}

fn cause(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return "no answer in time; check the endpoint, or raise --etcd-s3-timeout".into();
    }
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    match &cause {
        text if text.contains("certificate") => format!("{cause}; give its CA with --etcd-s3-endpoint-ca"),
        text if text.contains("corrupt message") => format!("{cause}; for plain HTTP add --etcd-s3-insecure"),
        _ => cause,
    }
}

/// The text of an element, cut short and made printable.
fn element(body: &[u8], name: &str) -> Option<String> {
    let body = String::from_utf8_lossy(body);
    let text = body.split_once(&format!("<{name}>"))?.1.split_once('<')?.0;
    Some(text.chars().filter(|c| !c.is_control()).take(300).collect())
}

/// Only the code and the message: the rest of an error repeats the signed request.
fn refusal(answer: &Answer) -> String {
    let code = element(&answer.body, "Code").unwrap_or_else(|| answer.status.to_string());
    let fix = match code.as_str() {
        "SignatureDoesNotMatch" | "InvalidAccessKeyId" => "; check the access key and the secret key",
        "NoSuchBucket" => "; create it, or correct --etcd-s3-bucket",
        "PermanentRedirect" | "AuthorizationQueryParametersError" => "; check --etcd-s3-region",
        _ => "",
    };
    let message = element(&answer.body, "Message").map(|message| format!(" ({message})")).unwrap_or_default();
    format!("{code}{message}{fix}")
}
