//! A release server on loopback that misbehaves on request. It also answers as a proxy.

use std::{
    collections::{HashMap, VecDeque},
    io,
    sync::Arc,
};

use aws_lc_rs::digest::{SHA256, digest};
use flate2::{Compression, write::GzEncoder};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use crate::{Program, pins::Pin};

/// What to do to the next request for a program. Requests for checksums are left alone.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    CutAfter(usize),
    StallAfter(usize),
    Status(u16),
    IgnoreRange,
    WrongRange,
    Corrupt,
    Huge,
}

#[derive(Default)]
pub struct State {
    pub files: HashMap<String, Vec<u8>>,
    pub faults: VecDeque<Fault>,
    /// Each request's target, as sent.
    pub targets: Vec<String>,
    /// Where each request for a program asked to start.
    pub offsets: Vec<usize>,
}

pub struct Server {
    pub url: String,
    pub state: Arc<Mutex<State>>,
}

pub fn contents(name: &str, arch: &str) -> Vec<u8> {
    format!("{name} for {arch}\n").repeat(500).into_bytes()
}

pub fn archive(members: &[(String, Vec<u8>)], kind: tar::EntryType) -> Vec<u8> {
    let mut builder = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (path, data) in members {
        let mut header = tar::Header::new_gnu();
        // Not `set_path`, which tidies "./" away and refuses "..".
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_entry_type(kind);
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, data.as_slice()).unwrap();
    }
    builder.into_inner().unwrap().finish().unwrap()
}

impl Server {
    /// Serves every pinned release for `arch`.
    pub async fn start(arch: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let pins: Vec<Pin> = Program::ALL.iter().copied().chain([Program::Crictl]).filter_map(Pin::of).collect();
        for pin in &pins {
            let together = pins.iter().filter(|other| other.url(arch) == pin.url(arch));
            let members: Vec<_> = together
                .flat_map(|other| other.program.files())
                .filter_map(|name| Some((pin.member(arch, name)?, contents(name, arch))))
                .map(|(path, data)| (if pin.program == Program::Cni { format!("./{path}") } else { path }, data))
                .collect();
            let body = match members.as_slice() {
                [] => contents(pin.program.name(), arch),
                members => archive(members, tar::EntryType::Regular),
            };
            server.publish(pin.program, arch, body);
        }
        let state = server.state.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(answer(stream, state.clone()));
            }
        });
        server
    }

    /// Publishes a download with its checksum, in the maker's format.
    pub fn publish(&self, program: Program, arch: &str, body: Vec<u8>) {
        let pin = Pin::of(program).unwrap();
        let (url, sum, other) = (pin.url(arch), hex::encode(digest(&SHA256, &body)), "0".repeat(64));
        let name = url.rsplit('/').next().unwrap();
        let list = match pin.project.name.as_str() {
            "kubernetes" | "crictl" => sum,
            "runc" => {
                format!("-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n{other}  runc.armel\n{sum}  {name}\n")
            }
            "etcd" => format!("{other}  etcd-darwin.zip\n{sum}  {name}\n"),
            _ => format!("{sum}  {name}\n"),
        };
        let files = &mut self.state.lock().files;
        files.insert(url.replace("https:/", ""), body);
        files.insert(pin.checksums_url(arch).replace("https:/", ""), list.into_bytes());
    }

    pub fn misbehave(&self, faults: &[Fault]) {
        self.state.lock().faults = faults.iter().copied().collect();
    }

    pub fn offsets(&self) -> Vec<usize> {
        self.state.lock().offsets.clone()
    }
}

async fn answer(stream: TcpStream, state: Arc<Mutex<State>>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await? > 0 {}
    let (reply, stall) = reply(&head, &mut state.lock());
    stream.write_all(&reply).await?;
    if stall {
        stream.read_to_end(&mut Vec::new()).await?;
    }
    Ok(())
}

fn reply(head: &str, state: &mut State) -> (Vec<u8>, bool) {
    let bare =
        |status: u16| (format!("HTTP/1.1 {status} No\r\ncontent-length: 0\r\nconnection: close\r\n\r\n").into(), false);
    let target = head.split(' ').nth(1).unwrap_or_default();
    state.targets.push(target.to_owned());
    let path = target.strip_prefix("http://").map_or(target, |rest| &rest[rest.find('/').unwrap()..]);
    let Some(mut body) = state.files.get(path).cloned() else { return bare(404) };
    let range = head.lines().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
    let mut offset = range.unwrap_or(0);
    let mut fault = None;
    if !path.to_lowercase().contains("sha256") {
        state.offsets.push(offset);
        fault = state.faults.pop_front();
    }
    match fault {
        Some(Fault::Status(status)) => return bare(status),
        Some(Fault::IgnoreRange) => offset = 0,
        Some(Fault::WrongRange) => offset += 1,
        Some(Fault::Corrupt) => body[offset] ^= 1,
        _ if offset >= body.len() => return bare(416),
        _ => {}
    }
    let status = match offset {
        0 => "200 OK".to_owned(),
        _ => format!("206 Partial\r\ncontent-range: bytes {offset}-{}/{}", body.len() - 1, body.len()),
    };
    let mut body = &body[offset..];
    let length = if fault == Some(Fault::Huge) { 1 << 40 } else { body.len() };
    if let Some(Fault::CutAfter(sent) | Fault::StallAfter(sent)) = fault {
        body = &body[..sent];
    }
    let head = format!("HTTP/1.1 {status}\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n");
    ([head.as_bytes(), body].concat(), matches!(fault, Some(Fault::StallAfter(_))))
}
