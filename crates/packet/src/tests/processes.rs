//! Real processes: this test binary, started again.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use coracle_host::process::Running;
use coracle_supervise::{ChildState, Leftovers};
use rustix::process::{Pid, Signal};

use super::rig::{self, Node, Wish, ask, feed, freeze, is_reaped, report, send, signal, soon, until};
use crate::instance::Instance;
use crate::{Control, LONGEST_MESSAGE, PacketServer, end_all};

#[test]
fn only_a_node_starts_a_packet_server() {
    rig::serve_if_asked();
    assert!(Control::enter("echo").err().unwrap().to_string().contains("run `coracle server`"));
}

#[tokio::test]
async fn it_outlives_a_killed_supervisor_with_nothing_of_its_and_hands_over_to_the_next_build() {
    const DIR: &str = "TEST_SUPERVISOR_DIR";
    if let Some(dir) = std::env::var_os(DIR) {
        let link = rig::server(&rig::supervisor(dir.as_ref())).connect().await.unwrap();
        eprintln!("{} {}", link.pid(), feed(&link, "old").await);
        return soon(std::future::pending()).await;
    }
    let node = Node::new();
    let program = node.0.path().join("program");
    // Not by this process: a descriptor open for writing would leak into other tests' forks, and forbid the `exec`.
    assert!(Command::new("cp").arg(std::env::current_exe().unwrap()).arg(&program).status().unwrap().success());
    for private in [&program, node.0.path()] {
        std::fs::set_permissions(private, std::fs::Permissions::from_mode(0o700)).unwrap();
    }
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec "$0" --nocapture it_outlives_a_killed_supervisor 9>&2"#]).arg(&program);
    command.env(DIR, node.0.path()).env("CORACLE_TOKEN", "secret").stdout(Stdio::null()).stderr(Stdio::piped());
    let mut first = command.process_group(0).spawn().unwrap();
    let (mut output, mut line) = (BufReader::new(first.stderr.take().unwrap()), String::new());
    output.read_line(&mut line).unwrap();
    let (pid, address) = line.trim().split_once(' ').unwrap();
    let (pid, address): (u32, SocketAddr) = (pid.parse().expect(&line), address.parse().unwrap());

    rustix::process::kill_process_group(Pid::from_child(&first), Signal::KILL).unwrap();
    first.wait().unwrap();
    // The pipe ends only if the packet server has no copy of it.
    soon(tokio::task::spawn_blocking(move || output.read_to_string(&mut line))).await.unwrap().unwrap();
    assert!(Leftovers::find(&node.0.path().join("run")).is_empty());
    assert_eq!(ask(address).await, "old");
    assert_eq!(std::fs::read(format!("/proc/{pid}/environ")).unwrap(), b"CORACLE_PACKET_SERVER=info\0");

    let link = node.start().1.connect().await.unwrap();
    assert_eq!((link.is_new(), feed(&link, "new").await), (true, address));
    until(|| Running::find(pid).is_none()).await;
    assert_eq!(ask(address).await, "new");
}

#[tokio::test]
async fn it_has_no_privilege() {
    let node = Node::new();
    let pid = node.start().1.connect().await.unwrap().pid();
    // In a test binary, the thread that serves is not the first.
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let mut threads = threads.map(|thread| std::fs::read_to_string(thread.unwrap().path().join("status")).unwrap());
    let status = threads.find(|status| status.starts_with("Name:\tcoracle-echo\n")).unwrap();
    let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    assert_eq!([field("Uid:"), field("Gid:")], ["65534\t65534\t65534\t65534"; 2]);
    assert_eq!([field("Groups:"), field("NoNewPrivs:")], ["", "1"]);
    assert_eq!(["CapInh:", "CapPrm:", "CapEff:", "CapBnd:", "CapAmb:"].map(field), ["0000000000000000"; 5]);
    assert_eq!(field("NSsid:"), pid.to_string());
    // The files of a process that is not dumpable are root's.
    assert_eq!(Path::new(&format!("/proc/{pid}/mem")).metadata().unwrap().uid(), 0);
}

#[tokio::test]
async fn the_next_supervisor_of_the_same_build_adopts_it() {
    let node = Node::new();
    let (first, server) = node.start();
    let link = server.connect().await.unwrap();
    let (pid, address) = (link.pid(), feed(&link, "one").await);
    first.stop().await;
    drop((link, server));
    assert_eq!(ask(address).await, "one");

    let (second, server) = node.start();
    let link = server.connect().await.unwrap();
    assert_eq!((link.pid(), link.is_new(), feed(&link, "two").await), (pid, false, address));
    assert_eq!(ask(address).await, "two");
    let report = report(&second);
    assert_eq!((report.state, report.pid, report.restarts), (ChildState::Running, Some(pid), 0));
}

#[tokio::test]
async fn a_survivor_that_is_not_yet_adopted_is_listed_while_it_lives() {
    let node = Node::new();
    let (first, server) = node.start();
    let pid = server.connect().await.unwrap().pid();
    first.stop().await;
    let (second, _server) = node.start();
    assert_eq!((report(&second).state, report(&second).pid), (ChildState::Running, Some(pid)));
    end_all(second.records()).unwrap();
    until(|| second.board().report().processes.is_empty()).await;
}

#[tokio::test]
async fn no_packet_is_lost_in_hand_overs_even_when_one_is_left_half_done() {
    let node = Node::new();
    let (mut supervisor, server) = node.start();
    let link = server.connect().await.unwrap();
    let (mut pids, address) = (vec![link.pid()], feed(&link, "0").await);
    drop((link, server));
    let asking = tokio::spawn(async move { while ask(address).await != "5" {} });
    for build in ["1", "2", "3", "4", "5"] {
        supervisor.stop().await;
        let server;
        (supervisor, server) = node.start();
        let link = server.as_build(build).connect().await.unwrap();
        assert!(link.is_new() && Running::find(*pids.last().unwrap()).is_some());
        if build != "2" {
            feed(&link, build).await;
            until(|| pids.iter().all(|pid| is_reaped(*pid))).await;
        }
        pids.push(link.pid());
    }
    soon(asking).await.unwrap();
    assert_eq!(node.files().len(), 2);
}

#[tokio::test]
async fn a_predecessor_that_lingers_ends_without_a_supervisor() {
    let node = Node::new();
    let (first, server) = node.start();
    let link = server.connect().await.unwrap();
    link.send(&Wish::Linger).await.unwrap();
    feed(&link, "old").await;
    first.stop().await;
    let (second, server) = node.start();
    feed(&server.as_build("next").connect().await.unwrap(), "new").await;
    second.stop().await;
    until(|| Running::find(link.pid()).is_none()).await;
}

#[tokio::test]
async fn one_that_dies_is_reaped_and_packets_wait_for_the_next() {
    let node = Node::new();
    let (supervisor, server) = node.start();
    let mut link = server.connect().await.unwrap();
    let address = feed(&link, "one").await;
    signal(link.pid(), Signal::KILL);
    let failure = soon(link.recv::<String>()).await.unwrap_err();
    assert_eq!(failure.to_string(), "the packet server echo was killed by signal 9");
    assert!(is_reaped(link.pid()) && report(&supervisor).state == ChildState::Restarting);

    let answer = send(address, b"?").await;
    let link = server.connect().await.unwrap();
    feed(&link, "two").await;
    assert_eq!(answer.await, "two");
    let report = report(&supervisor);
    assert_eq!((report.state, report.pid, report.restarts), (ChildState::Running, Some(link.pid()), 1));
}

#[tokio::test]
async fn a_crash_loop_shows_its_complaint_and_slows_down() {
    let node = Node::new();
    let (supervisor, server) = node.start();
    let mut took = Duration::ZERO;
    for _ in 0..8 {
        let began = std::time::Instant::now();
        let mut link = server.connect().await.unwrap();
        took = began.elapsed();
        link.send(&Wish::Fail("no luck".into())).await.unwrap();
        soon(link.recv::<String>()).await.unwrap_err();
    }
    let report = report(&supervisor);
    assert_eq!((report.restarts, report.last_exit.unwrap().as_str()), (7, "exited with code 1: error: no luck"));
    assert!(took > Duration::from_millis(150), "{took:?}");
}

#[tokio::test]
async fn one_that_cannot_start_is_an_error_and_leaves_nothing() {
    let node = Node::new();
    let failure = node.start().1.in_test("--no-such-flag").connect().await.err().unwrap().to_string();
    assert!(failure.contains("exited with code") && failure.contains("no-such-flag"), "{failure}");
    assert!(node.files().is_empty());
}

#[tokio::test]
async fn a_hung_one_is_replaced_by_its_supervisor_or_the_next() {
    let node = Node::new();
    let (first, server) = node.start();
    let address = feed(&server.connect().await.unwrap(), "one").await;
    let mut link = server.connect().await.unwrap();
    freeze(link.pid()).await;
    // The clock then runs ahead whenever nothing happens.
    tokio::time::pause();
    let failure = link.recv::<String>().await.unwrap_err().to_string();
    tokio::time::resume();
    assert!(failure.ends_with("was killed, since it did not answer for 20 s"), "{failure}");
    until(|| Running::find(link.pid()).is_none()).await;
    let link = server.connect().await.unwrap();
    assert_eq!((feed(&link, "two").await, ask(address).await.as_str()), (address, "two"));

    first.stop().await;
    freeze(link.pid()).await;
    let (_second, server) = node.start();
    let connecting = tokio::spawn(async move { server.connect().await });
    tokio::task::yield_now().await;
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(21)).await;
    tokio::time::resume();
    assert!(soon(connecting).await.unwrap().unwrap().is_new());
    assert!(is_reaped(link.pid()));
}

#[tokio::test]
async fn an_idle_one_is_left_alone() {
    let node = Node::new();
    let link = node.start().1.connect().await.unwrap();
    for _ in 0..10 {
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(60)).await;
        tokio::time::resume();
        soon(link.commit()).await.unwrap();
    }
}

#[tokio::test]
async fn a_record_of_a_reused_id_harms_no_stranger_and_a_strangers_socket_is_told_nothing() {
    let node = Node::new();
    let (first, server) = node.start();
    let pid = server.connect().await.unwrap().pid();
    first.stop().await;
    let mut stranger = Command::new("sleep").arg("60").spawn().unwrap();
    let directory = node.0.path().join("run/packet");
    let mut record = Instance::all(&directory).remove(0).record;
    (record.pid, record.started) = (stranger.id(), 1);
    std::fs::write(directory.join("echo-0.json"), serde_json::to_vec(&record).unwrap()).unwrap();
    let socket = node.files().into_iter().find(|path| path.extension().unwrap() == "sock").unwrap();
    std::fs::remove_file(&socket).unwrap();
    let listener = std::os::unix::net::UnixListener::bind(socket).unwrap();

    let link = node.start().1.connect().await.unwrap();
    assert!(link.pid() != pid && is_reaped(pid) && stranger.try_wait().unwrap().is_none());
    assert_eq!(listener.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
    stranger.kill().unwrap();
    stranger.wait().unwrap();
}

#[tokio::test]
async fn stop_and_killall_end_it_and_free_its_port() {
    let node = Node::new();
    let (supervisor, server) = node.start();
    for by_killall in [false, true] {
        let link = server.connect().await.unwrap();
        let (pid, address) = (link.pid(), feed(&link, "one").await);
        if by_killall {
            supervisor.stop().await;
            freeze(pid).await;
            end_all(supervisor.records()).unwrap();
        } else {
            server.stop().await.unwrap();
            // Another test's fork may have the socket for a moment.
            until(|| std::net::UdpSocket::bind(address).is_ok()).await;
            assert_eq!(supervisor.board().report().processes, []);
        }
        assert!(is_reaped(pid) && node.files().is_empty());
    }
}

#[tokio::test]
async fn its_log_stays_capped_while_the_supervisor_is_away() {
    let node = Node::new();
    let (supervisor, server) = node.start();
    let address = feed(&server.connect().await.unwrap(), "one").await;
    supervisor.stop().await;
    for _ in 0..3 * crate::log::LIMIT / 50_000 {
        send(address, &[b'x'; 50_000]).await.await;
    }
    send(address, b"the last").await.await;
    let log = std::fs::read_to_string(report(&supervisor).log).unwrap();
    assert!(log.len() as u64 <= crate::log::LIMIT && log.ends_with("asked the last\n"));
}

#[tokio::test]
async fn on_a_thread_it_is_fed_adopted_replaced_and_stopped_alike() {
    let node = Node::new();
    let first = PacketServer::new(&rig::supervisor(node.0.path()), "echo").on_thread(rig::serve);
    let link = first.connect().await.unwrap();
    let address = feed(&link, "one").await;
    let mut link = first.connect().await.unwrap();
    assert!(!link.is_new());

    let long = "x".repeat(LONGEST_MESSAGE - 100);
    let failure = link.send(&Wish::Repeat(long.clone() + &long[..200])).await.unwrap_err();
    assert!(failure.to_string().contains("over the limit of 16 MiB"));
    link.send(&Wish::Repeat(long[..1 << 20].to_owned())).await.unwrap();
    assert!(soon(link.recv::<String>()).await.unwrap() == long[..1 << 20]);

    let next = first.as_build("next");
    let link = next.connect().await.unwrap();
    assert_eq!((link.is_new(), feed(&link, "two").await), (true, address));
    link.take_back("udp").await.unwrap();
    assert!(link.held().is_empty());
    until(|| std::net::UdpSocket::bind(address).is_ok()).await;
    next.stop().await.unwrap();
    assert!(node.files().is_empty());
}
