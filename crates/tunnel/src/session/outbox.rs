//! What waits to be sent.

use std::collections::VecDeque;
use std::task::Waker;

use bytes::Bytes;
use tokio_tungstenite::tungstenite::Message;

use crate::frame::{Frame, StreamId};

/// Room that an idle session keeps.
const SPARE_PLACES: usize = 8;

pub struct Outbox {
    serial: i64,
    /// Pings and flow control, which pass all data.
    urgent: VecDeque<Message>,
    /// A stream may have only a few frames of data here, so streams take turns.
    ordered: VecDeque<(Message, Option<StreamId>)>,
    pub driver: Option<Waker>,
}

impl Outbox {
    pub fn new() -> Self {
        let serial = fastrand::i64(0..i64::MAX / 2);
        Self { serial, urgent: VecDeque::new(), ordered: VecDeque::new(), driver: None }
    }

    pub fn len(&self) -> usize {
        self.urgent.len() + self.ordered.len()
    }

    pub fn push(&mut self, stream: StreamId, frame: Frame<&[u8]>) {
        self.serial += 1;
        let message = Message::Binary(frame.encode(self.serial, stream));
        match frame {
            Frame::Pause | Frame::Resume | Frame::Consumed(_) => self.urgent.push_back(message),
            Frame::Data(_) => self.ordered.push_back((message, Some(stream))),
            // Whatever ends a stream must not overtake its data.
            _ => self.ordered.push_back((message, None)),
        }
        self.wake();
    }

    pub fn ping(&mut self) {
        self.urgent.push_back(Message::Ping(Bytes::new()));
        self.wake();
    }

    pub fn pong(&mut self) {
        self.urgent.push_back(Message::Pong(Bytes::new()));
        self.wake();
    }

    /// With data comes its stream.
    pub fn pop(&mut self) -> Option<(Message, Option<StreamId>)> {
        let next = self.urgent.pop_front().map(|message| (message, None)).or_else(|| self.ordered.pop_front());
        if next.is_none() {
            self.urgent.shrink_to(SPARE_PLACES);
            self.ordered.shrink_to(SPARE_PLACES);
        }
        next
    }

    pub fn wake(&mut self) {
        wake(&mut self.driver);
    }
}

pub fn wake(waiting: &mut Option<Waker>) {
    if let Some(waker) = waiting.take() {
        waker.wake();
    }
}
