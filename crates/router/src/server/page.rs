//! The router's own answers. They name the cause, and nothing inside the cluster.

use coracle_gateway::{Body, body};
use http::header::{CACHE_CONTROL, CONTENT_TYPE, LOCATION, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Response, StatusCode, Uri};

#[derive(Clone, Copy, Debug)]
pub struct Page(StatusCode, &'static str);

pub const BAD_HOST: Page = Page(StatusCode::BAD_REQUEST, "the request must name one valid host");
pub const BAD_PATH: Page = Page(StatusCode::BAD_REQUEST, "the path must begin with / and have no . or .. segment");
pub const BAD_BODY: Page = Page(StatusCode::BAD_REQUEST, "the request's body broke off or is malformed");
pub const NO_ROUTE: Page = Page(StatusCode::NOT_FOUND, "no Ingress has a rule for this host and path");
pub const NO_TUNNEL: Page = Page(StatusCode::METHOD_NOT_ALLOWED, "CONNECT is not served");
pub const SLOW_BODY: Page = Page(StatusCode::REQUEST_TIMEOUT, "the request's body stalled");
pub const LARGE_BODY: Page = Page(StatusCode::PAYLOAD_TOO_LARGE, "the request's body is over this route's limit");
pub const MISDIRECTED: Page = Page(StatusCode::MISDIRECTED_REQUEST, "this connection was made for another host");
pub const UNREACHABLE: Page = Page(StatusCode::BAD_GATEWAY, "no endpoint of the backend can be reached");
pub const BROKEN: Page = Page(StatusCode::BAD_GATEWAY, "the backend gave no valid answer");
pub const UNRESOLVED: Page = Page(StatusCode::BAD_GATEWAY, "the backend's name has no address");
pub const FORBIDDEN: Page = Page(StatusCode::BAD_GATEWAY, "the backend's address is of a kind that is never served");
pub const NO_ENDPOINT: Page = Page(StatusCode::SERVICE_UNAVAILABLE, "the backend has no ready endpoint");
pub const BUSY: Page = Page(StatusCode::SERVICE_UNAVAILABLE, "too many requests are under way");
pub const LATE: Page = Page(StatusCode::GATEWAY_TIMEOUT, "the backend did not answer in time");
pub const LOOP: Page = Page(StatusCode::LOOP_DETECTED, "the backend leads back to this router");

impl Page {
    pub fn response(self) -> Response<Body> {
        plain(self.0, self.1)
    }
}

pub fn refusal(status: u16, reason: &str) -> Response<Body> {
    let status = StatusCode::from_u16(status).ok().filter(|status| status.as_u16() >= 400);
    plain(status.unwrap_or(StatusCode::SERVICE_UNAVAILABLE), reason)
}

pub fn redirect(name: &str, uri: &Uri) -> Result<Response<Body>, Page> {
    let location = format!("https://{name}{}", uri.path_and_query().map_or("/", |path| path.as_str()));
    let mut response = plain(StatusCode::PERMANENT_REDIRECT, "use HTTPS");
    response.headers_mut().insert(LOCATION, HeaderValue::try_from(location).map_err(|_| BAD_PATH)?);
    Ok(response)
}

fn plain(status: StatusCode, cause: &str) -> Response<Body> {
    let mut response = Response::new(body::full(format!("{status}: {cause}\n")));
    *response.status_mut() = status;
    let headers =
        [(CONTENT_TYPE, "text/plain; charset=utf-8"), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
