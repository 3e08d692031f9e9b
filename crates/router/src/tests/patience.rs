//! Time-outs that are too long to wait for, on a clock that skips ahead.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::rc::Rc;

use tokio::task::LocalSet;
use tokio::time::{Instant, timeout};

use crate::limits::{FIRST_REQUEST, HANDSHAKE, IDLE};
use crate::server::connection;
use crate::server::state::State;

#[tokio::test(start_paused = true)]
async fn a_caller_that_stalls_is_let_go_in_time() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    for (secure, sent, limit) in [
        (true, "\x16\x03", HANDSHAKE),
        (false, "", HANDSHAKE),
        (false, "PR", HANDSHAKE),
        (false, "GET / HTTP/1.1\r\nHost:", FIRST_REQUEST),
        (false, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0", FIRST_REQUEST),
        (false, "GET / HTTP/1.1\r\nHost: a\r\n\r\nGET / HT", IDLE),
    ] {
        let mut caller = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        caller.write_all(sent.as_bytes()).unwrap();
        let (tcp, address) = listener.accept().unwrap();
        tcp.set_nonblocking(true).unwrap();
        let (tcp, state) = (tokio::net::TcpStream::from_std(tcp).unwrap(), Rc::new(State::default()));
        if !sent.is_empty() {
            tcp.readable().await.unwrap();
        }
        tcp.writable().await.unwrap();
        let (seat, began) = (state.seats.take(address.ip()).unwrap(), Instant::now());
        let life = connection::run(state.clone(), tcp, seat, secure);
        LocalSet::new().run_until(timeout(limit * 3 / 2, life)).await.expect(sent);
        assert!(began.elapsed() >= limit && state.seats.are_empty(), "{sent:?}: {:?}", began.elapsed());
    }
}
