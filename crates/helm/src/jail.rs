//! Runs a program with no rights, in a root that holds only itself and the files that it is given.
//!
//! A thread of its own takes a new mount namespace and moves into an empty tmpfs, so this needs no user namespace,
//! and no credential touches a disk. The kernel removes it all when that thread ends. Only the network is shared.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::RawFd;
use std::os::unix::fs::{OpenOptionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Gid, Mode, Uid};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{self, Resource, Rlimit, Signal};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};
use tokio::sync::oneshot;

/// No distribution, systemd or common image uses it, and it fits a user namespace of 65,536 ids.
const USER: u32 = 65527;
/// The only place where the program may write.
pub(crate) const WORK: &str = "/work";
/// Where a job leaves the one file that it hands back.
pub(crate) const OUT: &str = "/work/out";
const PROGRAM: &str = "/bin/helm";
/// Covered only in the new namespace. Every machine has it, and the program is never below it.
const NEW_ROOT: &str = "/proc";

const OUTPUT_BYTES: usize = 1 << 20;
const RESULT_BYTES: u64 = 20 << 20;
const MEMORY_BYTES: u64 = 2 << 30;
const GLANCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

#[derive(Debug, Default)]
pub(crate) struct Job {
    /// By absolute path.
    pub files: Vec<(String, Vec<u8>)>,
    pub env: Vec<(String, String)>,
    /// The arguments of each run of the program. The first that fails ends the job.
    pub steps: Vec<Vec<String>>,
    /// For all steps together.
    pub limit: Duration,
}

impl Job {
    /// Returns the file's path.
    pub fn add(&mut self, name: &str, content: impl Into<Vec<u8>>) -> String {
        let path = format!("{WORK}/{name}");
        self.files.push((path.clone(), content.into()));
        path
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Fault {
    /// The program did not start.
    Setup(String),
    /// It gave up, with this output.
    Failed(String),
    /// It was ended for this reason, and could not tidy up.
    Ended(String),
}

/// The file left in [`OUT`], or nothing. Dropping the future kills the program.
pub(crate) async fn run(program: PathBuf, job: Job) -> Result<Vec<u8>, Fault> {
    let (answer, outcome) = oneshot::channel();
    let work = move || {
        let outcome = work(&program, &job, &|| answer.is_closed());
        let _ = answer.send(outcome);
    };
    std::thread::Builder::new().name("helm".into()).spawn(work).map_err(cannot("start a thread"))?;
    outcome.await.unwrap_or_else(|_| Err(Fault::Ended("lost its thread; please report this".into())))
}

fn cannot<Error: Into<io::Error>>(action: &'static str) -> impl Fn(Error) -> Fault {
    move |error| Fault::Setup(format!("cannot {action} for helm: {}", error.into()))
}

fn work(program: &Path, job: &Job, is_unwanted: &(dyn Fn() -> bool + Sync)) -> Result<Vec<u8>, Fault> {
    let deadline = Instant::now() + job.limit;
    // Ours all close at `exec`, but not those that the server was itself started with.
    let listed = fs::read_dir("/proc/self/fd").map_err(cannot("list open files"))?;
    let open = listed.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let open: Vec<RawFd> = open.filter(|&descriptor| descriptor > 2).collect();
    enter_empty_root(program)?;
    furnish(job).map_err(cannot("write the files"))?;
    for arguments in &job.steps {
        // A thread can make only one process namespace, and that ends with its first process.
        let step = || {
            let (mut child, output) = start(program, arguments, job, open.clone())?;
            let outcome = follow(&mut child, output, deadline, job.limit, is_unwanted);
            let _ = child.kill();
            let _ = child.wait();
            outcome
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, step).map_err(cannot("start a thread"))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
    }
    result().map_err(|error| Fault::Failed(format!("cannot take the chart: {error}")))
}

fn enter_empty_root(program: &Path) -> Result<(), Fault> {
    // SAFETY: the table of descriptors stays shared; only this thread's root, directory and mounts become its own.
    unsafe { thread::unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }.map_err(|error| {
        Fault::Setup(format!("cannot make a mount namespace for helm: {error}; run the server as root"))
    })?;
    // Before all else, or the mounts below would appear on the machine too.
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .map_err(cannot("make the mounts private"))?;
    process::umask(Mode::from_raw_mode(0o022));
    let plain = MountFlags::NOSUID | MountFlags::NODEV;
    mount::mount("tmpfs", NEW_ROOT, "tmpfs", plain | MountFlags::NOEXEC, c"mode=755,size=512m,nr_inodes=16k")
        .map_err(cannot("mount a tmpfs"))?;
    let inside = format!("{NEW_ROOT}{PROGRAM}");
    fs::create_dir(format!("{NEW_ROOT}/bin")).and_then(|()| fs::write(&inside, "")).map_err(cannot("make a place"))?;
    mount::mount_bind(program, &inside).map_err(cannot("mount the program"))?;
    mount::mount_remount(&inside, plain | MountFlags::BIND | MountFlags::RDONLY, "")
        .map_err(cannot("make the program read-only"))?;
    // The old root lands on top of the new one, from where it is taken away with all that is below it.
    process::chdir(NEW_ROOT).and_then(|()| process::pivot_root(".", ".")).map_err(cannot("change the root"))?;
    mount::unmount(".", UnmountFlags::DETACH).and_then(|()| process::chdir("/")).map_err(cannot("drop the old root"))
}

fn furnish(job: &Job) -> io::Result<()> {
    let hand_over = |path: &Path| {
        let mut own = path.ancestors().take_while(|path| path.starts_with(WORK));
        own.try_for_each(|path| chown(path, Some(USER), Some(USER)))
    };
    fs::create_dir_all(OUT)?;
    hand_over(Path::new(OUT))?;
    for (path, content) in &job.files {
        let path = Path::new(path);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(path, content)?;
        hand_over(path)?;
    }
    Ok(())
}

fn start(program: &Path, arguments: &[String], job: &Job, open: Vec<RawFd>) -> Result<(Child, io::PipeReader), Fault> {
    // SAFETY: the table of descriptors stays shared; this concerns only the thread's children.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWPID | UnshareFlags::NEWIPC) }
        .map_err(cannot("make a process namespace"))?;
    let (output, writer) = io::pipe().map_err(cannot("make a pipe"))?;
    let mut command = Command::new(PROGRAM);
    command.arg0(program.file_name().unwrap_or_default());
    command.args(arguments).env_clear().envs(job.env.iter().cloned()).current_dir(WORK);
    command.stdin(Stdio::piped()).stdout(writer.try_clone().map_err(cannot("make a pipe"))?).stderr(writer);
    // SAFETY: the closure makes only system calls and allocates nothing, as is required between fork and exec.
    unsafe {
        command.pre_exec(move || {
            for &descriptor in &open {
                libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            Ok(give_up_rights()?)
        });
    }
    let mut child = command.spawn().map_err(|error| {
        let needs = "it must be linked statically, as its makers' builds are, and executable by every user";
        Fault::Setup(format!("cannot run helm as user {USER}: {error}; {needs}"))
    })?;
    drop(child.stdin.take());
    Ok((child, output))
}

/// After `fork`, so the calling thread is the whole process.
fn give_up_rights() -> rustix::io::Result<()> {
    process::setsid()?;
    for (resource, most) in [(Resource::Core, 0), (Resource::Data, MEMORY_BYTES)] {
        let most = Some(process::getrlimit(resource).maximum.map_or(most, |given| given.min(most)));
        process::setrlimit(resource, Rlimit { current: most, maximum: most })?;
    }
    thread::set_no_new_privs(true)?;
    for bit in 0..u64::BITS {
        // Fails past the kernel's last one.
        let _ = thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit));
    }
    let (user, group, none) = (Uid::from_raw(USER), Gid::from_raw(USER), CapabilitySet::empty());
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_res_uid(user, user, user)?;
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    // Last, since a change of user clears it.
    process::set_parent_process_death_signal(Some(Signal::KILL))
}

fn follow(
    child: &mut Child,
    mut pipe: io::PipeReader,
    deadline: Instant,
    limit: Duration,
    is_unwanted: &dyn Fn() -> bool,
) -> Result<(), Fault> {
    let (mut output, mut piece, mut is_open) = (Vec::new(), [0; 8192], true);
    loop {
        if is_unwanted() || Instant::now() > deadline {
            return Err(Fault::Ended(format!("did not finish in {} s", limit.as_secs())));
        }
        if output.len() > OUTPUT_BYTES {
            return Err(Fault::Ended(format!("printed more than {} MiB", OUTPUT_BYTES >> 20)));
        }
        if is_open {
            if poll(&mut [PollFd::new(&pipe, PollFlags::IN)], Some(&GLANCE)).is_ok_and(|ready| ready > 0) {
                let length = pipe.read(&mut piece).unwrap_or(0);
                output.extend(&piece[..length]);
                is_open = length > 0;
            }
            continue;
        }
        match child.try_wait().map_err(|error| Fault::Ended(format!("was lost: {error}")))? {
            Some(status) if status.success() => return Ok(()),
            Some(status) if status.code() == Some(1) => {
                return Err(Fault::Failed(String::from_utf8_lossy(&output).into_owned()));
            }
            // What Go prints at a crash is of no use to a user.
            Some(status) => {
                return Err(Fault::Ended(format!("crashed ({status}); it may use {} GiB", MEMORY_BYTES >> 30)));
            }
            None => std::thread::sleep(Duration::from_millis(2)),
        }
    }
}

/// The program has ended, but what it left is not trusted.
fn result() -> io::Result<Vec<u8>> {
    let Some(entry) = fs::read_dir(OUT)?.next() else { return Ok(Vec::new()) };
    let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(entry?.path())?;
    let mut content = Vec::new();
    if file.take(RESULT_BYTES + 1).read_to_end(&mut content)? as u64 > RESULT_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", RESULT_BYTES >> 20)));
    }
    Ok(content)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Debian's static busybox stands in for helm.
    async fn shell(script: &str, seconds: u64) -> Result<String, Fault> {
        let mut job = Job { limit: Duration::from_secs(seconds), ..Job::default() };
        job.add("given/file", "given");
        job.steps = vec![vec!["sh".into(), "-c".into(), script.into()]];
        let left = run("/bin/busybox".into(), job).await?;
        Ok(String::from_utf8(left).unwrap())
    }

    #[tokio::test]
    async fn the_program_sees_only_what_it_was_given_and_has_no_rights() {
        let script = r#"exec >out/seen 2>&1; echo $$ /* /*/* /work/*/*; read text <given/file; echo $text
            for path in /new /bin/new /bin/helm; do (: >$path) 2>&- || echo kept $path; done
            kill -0 -1 2>&- || echo alone"#;
        let expected = "1 /bin /work /bin/helm /work/given /work/out /work/given/file /work/out/seen\ngiven\n\
                        kept /new\nkept /bin/new\nkept /bin/helm\nalone\n";
        assert_eq!(shell(script, 120).await.unwrap(), expected);
        assert!(Path::new("/proc/self/status").exists(), "the caller keeps its own root");
    }

    #[tokio::test]
    async fn time_and_output_are_limited() {
        let ended = |why: &str| Err(Fault::Ended(why.into()));
        assert_eq!(shell("exec >&- 2>&-; while :; do :; done", 1).await, ended("did not finish in 1 s"));
        assert_eq!(shell("while :; do printf %9999s; done", 120).await, ended("printed more than 1 MiB"));
        assert_eq!(shell("echo why >&2; exit 1", 120).await, Err(Fault::Failed("why\n".into())));
    }
}
