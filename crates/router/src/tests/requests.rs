use coracle_gateway::body;
use hickory_proto::op::{Message, OpCode};
use hickory_proto::rr::{RData, Record};
use http::{Request, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::rig::*;
use crate::limits;
use crate::table::{Backend, Options, Protocol, Routes, Target};

#[test]
fn a_backend_learns_who_called_from_the_router_alone() {
    within(async |rig| {
        let _pod = Pod::mirror(1).await;
        rig.serve(Protocol::Http1, &[1], Options::default()).await;
        let forged = "X-Forwarded-For X_Forwarded_For x-forwarded.host X-Forwarded-User X-Real-IP x_real_ip Forwarded \
                      Proxy Keep-Alive Proxy-Authorization X-Named";
        let forged: String = forged.split(' ').map(|name| format!("{name}: forged\r\n")).collect();
        let connection = "Connection: close, x-named, x-forwarded-for, host";
        let request =
            format!("GET //a%2Fb?q=%20 HTTP/1.1\r\nHost: A.test.:8\r\n{forged}{connection}\r\nX-Own: 1\r\n\r\n");
        for (address, caller, node) in
            [(HTTP, "192.0.2.1", "192.0.2.1"), ("[2001:db8::1]:80", "2001:db8::1", r#"\"[2001:db8::1]\""#)]
        {
            let (_, seen) = raw(address, &request).await;
            let mut seen: Vec<&str> = seen.split_once("\r\n\r\n").unwrap().1.trim().lines().collect();
            seen.sort();
            let expected = format!(
                r#"1 GET //a%2Fb?q=%20 HTTP/1.1
cdn-loop: "coracle"
forwarded: "for={node};host=\"A.test.:8\";proto=http"
host: "A.test.:8"
x-forwarded-for: "{caller}"
x-forwarded-host: "A.test.:8"
x-forwarded-port: "80"
x-forwarded-proto: "http"
x-own: "1"
x-real-ip: "{caller}""#
            );
            assert_eq!(seen.join("\n"), expected);
        }
        eventually(async || figure(&rig.supervisor, r#"ingress_requests_total{code="2xx"}"#) >= 2).await;
    });
}

#[test]
fn each_kind_of_caller_reaches_each_kind_of_backend() {
    within(async |rig| {
        let _pod = Pod::mirror(1).await;
        for (protocol, seen_as) in [
            (Protocol::Http1, "/p?q HTTP/1.1"),
            (Protocol::H2c, "http://a.test/p?q HTTP/2.0"),
            (Protocol::Https, "https://a.test/p?q HTTP/2.0"),
        ] {
            rig.serve(protocol, &[1], Options::default()).await;
            for is_http2 in [false, true] {
                let mut client = Client::plain(is_http2).await;
                for method in ["POST", "GET"] {
                    let (_, seen) = client.ask(method, "http://a.test/p?q", "sent").await;
                    assert!(seen.starts_with(&format!("1 {method} {seen_as}\n")) && seen.ends_with("\nsent"), "{seen}");
                }
                assert_eq!(client.ask("HEAD", "http://a.test/../", "").await, (400, String::new()));
            }
        }
        let crumbs = Request::get("http://a.test/").header("cookie", "a=1").header("cookie", "b=2");
        let (_, seen) = read(Client::plain(true).await.send(crumbs, body::empty()).await).await;
        assert!(seen.contains(r#"cookie: "a=1; b=2""#), "{seen}");
    });
}

#[test]
fn what_cannot_be_served_gets_a_page_that_names_the_cause() {
    within(async |rig| {
        let _pod = Pod::mirror(1).await;
        let _silent = Pod::start(2, |_| std::future::pending::<Response<_>>()).await;
        for (name, pods) in [("web", &[1][..]), ("silent", &[2]), ("dead", &[3]), ("empty", &[])] {
            rig.endpoints(name, Protocol::Http1, pods);
        }
        let target = Target::Endpoints(vec![HTTP.parse().unwrap()]);
        rig.router.set_backend("loop", Some(Backend { protocol: Protocol::Http1, target }));
        let mut paths = ["web", "silent", "dead", "empty", "unknown", "loop"]
            .map(|name| prefix(&format!("/{name}"), to(name)))
            .to_vec();
        paths[0].route.options.body_limit = Some(4);
        paths[1].route.options = Options { answer_timeout: Some(1), silence_timeout: Some(1), ..Options::default() };
        paths.extend([prefix("/web/closed", refuse(403)), prefix("/secure", to("web"))]);
        paths[7].route.options.redirect_to_https = true;
        rig.publish(Routes { hosts: [("a.test".into(), paths)].into(), default: None }).await;

        let post =
            |path: &str, rest: &str| format!("POST {path} HTTP/1.1\r\nHost: a.test:80\r\nConnection: close\r\n{rest}");
        let chunked = |chunks: &str| post("/web", &format!("Transfer-Encoding: chunked\r\n\r\n{chunks}"));
        let cases = [
            (post("/other", "\r\n"), 404, "no Ingress has a rule"),
            (post("/web//Closed", "\r\n"), 403, "Forbidden: closed"),
            (post("/web/x/../closed", "\r\n"), 400, ".. segment"),
            (post("/secure/x?y", "\r\n"), 308, "location: https://a.test/secure/x?y\r\n"),
            (post("/empty", "\r\n"), 503, "no ready endpoint"),
            (post("/unknown", "\r\n"), 503, "no ready endpoint"),
            (post("/dead", "\r\n"), 502, "can be reached"),
            (post("/loop", "\r\n"), 508, "leads back"),
            (post("/silent", "\r\n"), 504, "in time"),
            (post("/silent", "Content-Length: 1\r\n\r\n1"), 504, "in time"),
            (post("/silent", "Content-Length: 2\r\n\r\n1"), 408, "stalled"),
            (post("/web", "Content-Length: 4\r\n\r\n1234"), 200, "1234"),
            (post("/web", "Content-Length: 5\r\n\r\n"), 413, "limit"),
            (chunked("4\r\n1234\r\n0\r\n\r\n"), 200, "1234"),
            (chunked("4\r\n1234\r\n1\r\n5\r\n"), 413, "limit"),
            (chunked("zz\r\n"), 400, "malformed"),
            (post("/web", "Host: b.test\r\n\r\n"), 400, "one valid host"),
            (post("/web", "\r\n").replace("a.test", "a\"b@a.test"), 400, "one valid host"),
            (post("/web", &format!("X: {}\r\n\r\n", "x".repeat(limits::HEADER_BYTES))), 431, ""),
            (post("/web", &format!("{}\r\n", "X: x\r\n".repeat(limits::HEADERS - 1))), 431, ""),
            (post("a.test:22", "\r\n").replace("POST", "CONNECT"), 405, "CONNECT"),
            ("GET /web HTTP/1.0\r\n\r\n".into(), 404, "no Ingress has a rule"),
        ];
        let check = async |(request, status, text): (String, u16, &str)| {
            let (got, page) = raw(HTTP, &request).await;
            assert!(got == status && page.contains(text) && !page.contains("10.42."), "{request:.200}\ngot {page}");
        };
        futures::future::join_all(cases.map(check)).await;
    });
}

#[test]
fn an_external_name_is_looked_up_and_may_not_lead_to_loopback() {
    within(async |rig| {
        let _pod = Pod::mirror(7).await;
        let private = std::net::TcpListener::bind("127.0.0.1:8080").unwrap();
        let resolver = TcpListener::bind(RESOLVER).await.unwrap();
        tokio::spawn(async move {
            while let Ok((mut tcp, _)) = resolver.accept().await {
                let mut query = vec![0; tcp.read_u16().await.unwrap().into()];
                tcp.read_exact(&mut query).await.unwrap();
                let query = Message::from_vec(&query).unwrap();
                let (name, mut reply) = (query.queries[0].name().clone(), Message::response(query.id, OpCode::Query));
                let known = [("far.test.", "10.42.0.7"), ("near.test.", "127.0.0.1")];
                for (_, address) in known.iter().filter(|(known, _)| name.to_string() == *known) {
                    reply.add_answer(Record::from_rdata(name.clone(), 5, RData::A(address.parse().unwrap())));
                }
                let reply = reply.to_vec().unwrap();
                tcp.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat()).await.unwrap();
            }
        });
        let named = |host: &str| Target::Name { host: host.into(), port: 8080 };
        for (target, text) in [
            (named("far.test"), "7 GET"),
            (named("unknown.test"), "has no address"),
            (named("near.test"), "never served"),
            (named("::ffff:127.0.0.1"), "never served"),
            (Target::Endpoints(vec![private.local_addr().unwrap()]), "never served"),
        ] {
            rig.router.set_backend("web", Some(Backend { protocol: Protocol::Http1, target }));
            rig.publish(Routes { default: Some(to("web")), ..Routes::default() }).await;
            let (_, page) = get("a.test", "/").await;
            assert!(page.contains(text), "{page}");
        }
        private.set_nonblocking(true).unwrap();
        assert!(private.accept().is_err());
    });
}
