//! Runs work in a second process, and walks away from it when time is up.
//!
//! A thread that waits for a frozen or dead file system cannot be killed, and keeps its whole process from ending.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal};

use crate::{Event, Sink};

/// What `work` sent before it returned, or before `limit` passed. The last is [`Event::Done`] if it returned.
///
/// # Safety
///
/// The process must have no other thread.
pub unsafe fn isolated(limit: Duration, work: impl FnOnce(&Sink)) -> io::Result<Vec<Event>> {
    let deadline = Instant::now() + limit;
    let (ours, theirs) = UnixStream::pair()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    // SAFETY: with one thread, as the caller promises, the copy holds no lock and may do anything.
    let forked = unsafe { libc::fork() };
    if forked < 0 {
        return Err(io::Error::last_os_error());
    }
    let Some(worker) = Pid::from_raw(forked) else {
        drop(ours);
        serve(theirs, &null, work)
    };
    drop(theirs);
    let events = listen(&ours, deadline);
    // Its group holds the programs that it ran. It is not waited for, so the number stays its own.
    let _ = rustix::process::kill_process_group(worker, Signal::KILL);
    let _ = rustix::process::kill_process(worker, Signal::KILL);
    Ok(events)
}

fn serve(stream: UnixStream, null: &File, work: impl FnOnce(&Sink)) -> ! {
    let _ = rustix::process::setpgid(None, None);
    let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
    // Whoever reads our output waits for every holder of it.
    let _ = (rustix::stdio::dup2_stdin(null), rustix::stdio::dup2_stdout(null), rustix::stdio::dup2_stderr(null));
    let stream = Mutex::new(stream);
    let sink = Sink::new(move |event| {
        if let Ok(line) = serde_json::to_string(&event) {
            let _ = stream.lock().write_all((line + "\n").as_bytes());
        }
    });
    if catch_unwind(AssertUnwindSafe(|| work(&sink))).is_ok() {
        sink.send(Event::Done);
    }
    // SAFETY: ends this process, without the exit handlers that belong to the first.
    unsafe { libc::_exit(0) }
}

fn listen(stream: &UnixStream, deadline: Instant) -> Vec<Event> {
    let (mut reader, mut events) = (BufReader::new(stream), Vec::new());
    while !matches!(events.last(), Some(Event::Done)) {
        let mut line = String::new();
        // A time-out of zero is refused, which ends the loop as well.
        let left = deadline.saturating_duration_since(Instant::now());
        match stream.set_read_timeout(Some(left)).and_then(|()| reader.read_line(&mut line)) {
            Ok(1..) => events.extend(serde_json::from_str::<Event>(&line).ok()),
            _ => break,
        }
    }
    events
}
