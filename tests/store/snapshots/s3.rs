//! Snapshots in a real S3 server, on loopback.

use std::io::{BufRead, BufReader, Write, copy};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};

use super::minio::{self, KEY, SECRET};
use super::*;
use crate::rig::{Port, Process};

/// Leads every tunnel to `server`, whatever name is asked for.
fn proxy(server: SocketAddr) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let _ = BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let far = TcpStream::connect(server).unwrap();
            for (mut from, mut to) in [(client.try_clone().unwrap(), far.try_clone().unwrap()), (far, client)] {
                std::thread::spawn(move || copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write)));
            }
        }
    });
    address
}

/// A key, a secret and a session token.
fn temporary_credentials(desk: &Desk, server: SocketAddr) -> [String; 3] {
    let mut curl = Command::new("curl");
    curl.args(["-sS", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:sts", "--user", &format!("{KEY}:{SECRET}")]);
    curl.args(["--data", "Action=AssumeRole&Version=2011-06-15", "--cacert"]).arg(desk.path("certs/public.crt"));
    let answer = String::from_utf8(curl.arg(format!("https://{server}/")).output().unwrap().stdout).unwrap();
    let text = |name| answer.split_once(&format!("<{name}>")).expect(&answer).1.split('<').next().unwrap().to_owned();
    ["AccessKeyId", "SecretAccessKey", "SessionToken"].map(text)
}

#[tokio::test]
async fn snapshots_go_to_s3_are_pruned_there_and_come_back() {
    let (desk, port) = (Desk::new(), Port::reserve());
    let names = ["127.0.0.1", "backups.s3.test"].map(String::from);
    let certified = rcgen::generate_simple_self_signed(names).unwrap();
    ["certs", "objects/backups"].into_iter().for_each(|dir| fs::create_dir_all(desk.path(dir)).unwrap());
    fs::write(desk.path("certs/public.crt"), certified.cert.pem()).unwrap();
    fs::write(desk.path("certs/private.key"), certified.signing_key.serialize_pem()).unwrap();
    let mut command = Command::new(minio::program());
    command.env_clear().envs(minio::VARIABLES).env("MINIO_DOMAIN", "s3.test").env("HOME", desk.0.path());
    command.current_dir(desk.0.path()).args(["server", "objects", "--certs-dir", "certs", "--address"]);
    let mut server = Process::spawn(command.arg(port.address().to_string()));
    server.wait_until(|log| log.contains("API:")).unwrap();

    let place = format!("--s3-endpoint {} --s3-bucket backups --s3-folder /a+b/é/ --node-name one", port.address());
    let untrusting = format!("{place} --s3-access-key {KEY} --s3-secret-key {SECRET}");
    let s3 = format!("{untrusting} --s3-endpoint-ca certs/public.crt");
    let store = Served::start(&Engine::Sqlite.endpoint(), &[]);
    put(&store, "/small", "value").await;
    let small = desk.save(&store.address(), &s3);
    let other = desk.save(&store.address(), &format!("{untrusting} --s3-skip-ssl-verify --name other"));

    let save = format!("save --endpoint {} --dir refused", store.address());
    desk.refuse(&format!("{save} {untrusting}"), "--etcd-s3-endpoint-ca");
    desk.refuse(&format!("{save} {place}"), "--etcd-s3-access-key");
    desk.refuse(&format!("{save} {s3} --s3-bucket missing"), "NoSuchBucket");
    let complaint = desk.refuse(&format!("{save} {s3} --s3-secret-key mistaken"), "SignatureDoesNotMatch");
    assert!(complaint.contains("on this machine") && !complaint.contains("mistaken") && !complaint.contains("X-Amz"));

    // In two parts, through a proxy, to the bucket's own name, with a session token.
    for key in 0..9 {
        put(&store, &format!("/large/{key}"), noise(1_000_000)).await;
    }
    let [key, secret, token] = temporary_credentials(&desk, port.address());
    let roundabout = format!(
        "{s3} --etcd-s3-endpoint s3.test --etcd-s3-bucket-lookup-type dns --etcd-s3-proxy http://{} --retention 1 \
         --s3-access-key={key} --s3-secret-key={secret} --s3-session-token={token}",
        proxy(port.address())
    );
    let large = desk.save(&store.address(), &roundabout);
    assert!(!desk.path(&small).exists());
    let listed = desk.list(&format!("{s3} --dir empty"));
    let locations: Vec<_> = listed.iter().map(|entry| entry["location"].as_str().unwrap()).collect();
    assert_eq!(locations, [&other, &large].map(|name| format!("s3://backups/a+b/é/{name}")));

    fs::remove_file(desk.path(&large)).unwrap();
    desk.run(&format!("restore {large} --endpoint sqlite://by-name.db {s3}"));
    assert!(everything(&Served::start(&desk.sqlite("by-name.db"), &[]), 0).await.1 == everything(&store, 0).await.1);
    desk.run(&format!("restore {} --endpoint sqlite://by-url.db {s3} --s3-folder other", locations[0]));
    desk.refuse(&format!("restore {small} --endpoint sqlite://gone.db {s3}"), "does not exist");

    server.signal(rustix::process::Signal::STOP);
    desk.refuse(&format!("list --endpoint unix://none {s3} --s3-timeout 1s"), "no answer in time");
}
