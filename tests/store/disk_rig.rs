//! Small disks of a test's own, and the requests that the tests of disks and growth share.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use bytes::Bytes;
use coracle_etcd_api::kv_client::KvClient;
use coracle_etcd_api::request_op::Request;
use coracle_etcd_api::watch_client::WatchClient;
use coracle_etcd_api::watch_request::RequestUnion;
use coracle_etcd_api::*;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount};
use tempfile::TempDir;
use tonic::transport::Channel;
use tonic::{Status, Streaming};

use crate::rig::{PATIENCE, eventually, scratch};

pub const MIB: u64 = 1 << 20;
pub type Kv = KvClient<Channel>;

fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// ext4 on a loop device. Only the calling thread and its children see it, so it goes however the test ends.
pub struct Disk {
    memory: TempDir,
    cuts: u32,
}

impl Disk {
    pub fn new(bytes: u64) -> Self {
        let memory = scratch();
        // SAFETY: only the mounts are unshared; descriptors stay shared with the other threads.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0, "a mount namespace needs root");
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        mount("tmpfs", memory.path(), "tmpfs", MountFlags::empty(), None).unwrap();
        let disk = Self { memory, cuts: 0 };
        File::create(disk.image()).unwrap().set_len(bytes).unwrap();
        let options = ["-q", "-b", "4096", "-m", "0", "-E", "lazy_itable_init=0,lazy_journal_init=0"];
        run(Command::new("mkfs.ext4").args(options).arg(disk.image()));
        fs::create_dir(disk.path()).unwrap();
        disk.mount();
        disk
    }

    fn image(&self) -> PathBuf {
        self.memory.path().join(format!("image{}", self.cuts))
    }

    fn mount(&self) {
        run(Command::new("mount").args(["-t", "ext4", "-o", "loop"]).arg(self.image()).arg(self.path()));
    }

    pub fn path(&self) -> PathBuf {
        self.memory.path().join("mounted")
    }

    /// Keeps what the device holds at this instant, and forgets what only the kernel has.
    pub fn cut_power(&mut self) {
        let device = fs::metadata(self.path()).unwrap().dev();
        let counters = format!("/sys/dev/block/{}:{}/stat", libc::major(device), libc::minor(device));
        // The device's count of finished writes, unless a request is in flight.
        let settled = || {
            let line = fs::read_to_string(&counters).unwrap();
            let fields: Vec<u64> = line.split_whitespace().map(|field| field.parse().unwrap()).collect();
            assert!(fields[4] > 0 || fields[8] > 0, "the device does not count its writes");
            (fields[8] == 0).then_some(fields[4])
        };
        let old = self.image();
        self.cuts += 1;
        eventually("a copy during which the device stood still", || {
            let before = settled()?;
            run(Command::new("cp").arg(&old).arg(self.image()));
            (settled()? == before).then_some(())
        });
        unmount(self.path(), UnmountFlags::DETACH).unwrap();
        fs::remove_file(old).unwrap();
        self.mount();
    }

    /// Takes every free block, as another program would.
    pub fn fill(&self) {
        let mut filler = File::options().create(true).append(true).open(self.path().join("filler")).unwrap();
        // Writing back releases blocks that were set aside for it.
        for size in [MIB as usize, 4096, 4096] {
            let chunk = vec![1; size];
            while filler.write_all(&chunk).is_ok() {}
            rustix::fs::syncfs(&filler).unwrap();
        }
        assert_eq!(filler.write_all(&[1; 4096]).unwrap_err().kind(), std::io::ErrorKind::StorageFull);
    }

    pub fn free(&self) {
        fs::remove_file(self.path().join("filler")).unwrap();
        rustix::fs::syncfs(File::open(self.path()).unwrap()).unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = unmount(self.memory.path(), UnmountFlags::DETACH);
    }
}

pub fn endpoint(directory: &Path) -> String {
    format!("sqlite://{}/state.db", directory.display())
}

/// Zero if there is no such file.
pub fn length(path: impl AsRef<Path>) -> u64 {
    fs::metadata(path).map_or(0, |file| file.len())
}

/// Bytes that do not compress. The same seed gives the same ones.
pub fn noise(seed: u64, length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

pub fn put(key: impl Into<Bytes>, value: impl Into<Bytes>) -> Request {
    Request::RequestPut(PutRequest { key: key.into(), value: value.into(), ..Default::default() })
}

pub fn delete(key: impl Into<Bytes>) -> Request {
    Request::RequestDeleteRange(DeleteRangeRequest { key: key.into(), ..Default::default() })
}

/// One transaction, and its revision.
pub async fn write(kv: &Kv, requests: impl IntoIterator<Item = Request>) -> Result<i64, Status> {
    let success = requests.into_iter().map(|request| RequestOp { request: Some(request) }).collect();
    let response = kv.clone().txn(TxnRequest { success, ..Default::default() }).await?;
    Ok(response.into_inner().header.unwrap().revision)
}

pub fn everything() -> RangeRequest {
    RangeRequest { key: "\0".into(), range_end: "\0".into(), ..Default::default() }
}

pub async fn list(kv: &Kv) -> Result<RangeResponse, Status> {
    Ok(kv.clone().range(everything()).await?.into_inner())
}

/// Returns once the rows are gone.
pub async fn compact(kv: &Kv, revision: i64) {
    kv.clone().compact(CompactionRequest { revision, physical: true }).await.unwrap();
}

/// Of every key.
pub async fn unconfirmed_watch(channel: Channel, start_revision: i64) -> Streaming<WatchResponse> {
    let create = WatchCreateRequest { key: "\0".into(), range_end: "\0".into(), start_revision, ..Default::default() };
    let requests = futures::stream::iter([WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) }]);
    let mut client = WatchClient::new(channel).max_decoding_message_size(usize::MAX);
    client.watch(requests).await.unwrap().into_inner()
}

pub async fn watch(channel: Channel, start_revision: i64) -> Streaming<WatchResponse> {
    let mut responses = unconfirmed_watch(channel, start_revision).await;
    assert!(next(&mut responses).await.created);
    responses
}

pub async fn next(responses: &mut Streaming<WatchResponse>) -> WatchResponse {
    tokio::time::timeout(PATIENCE, responses.message()).await.unwrap().unwrap().unwrap()
}
