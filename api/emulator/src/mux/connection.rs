//! What all channels of one connection share: the table of channels, and the queue of frames to send.

use std::collections::HashMap;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::SetOnce;

use super::state::{ChannelState, Frame, WireError};

const CONNECTION_LOST: Frame = Frame::Close(Some(WireError::Errno(libc::ECONNRESET)));

/// Work for the thread that writes the connection.
pub enum Outgoing {
    Control(u64, Frame),
    Data(u64, Vec<u8>, Arc<ChannelState>),
    /// The sender is dropped once all earlier frames are written.
    Flush(Sender<()>),
}

pub struct Connection {
    outbox: Sender<Outgoing>,
    window: usize,
    channels: Mutex<HashMap<u64, Arc<ChannelState>>>,
    /// Set, with `channels` locked, once the peer has gone.
    pub disconnected: SetOnce<()>,
}

impl Connection {
    pub fn new(outbox: Sender<Outgoing>, window: usize) -> Self {
        Self {
            outbox,
            window,
            channels: Mutex::default(),
            disconnected: SetOnce::new(),
        }
    }

    pub fn add_channel(&self, id: u64) -> Arc<ChannelState> {
        let state = Arc::new(ChannelState::new(self.window));
        let mut channels = self.channels();
        if self.disconnected.initialized() {
            state.receive(CONNECTION_LOST);
        } else {
            channels.insert(id, state.clone());
        }
        state
    }

    /// A frame for a channel that is closed is dropped.
    pub fn deliver(&self, id: u64, frame: Frame) {
        let state = match frame {
            Frame::Close(_) => self.channels().remove(&id),
            _ => self.channels().get(&id).cloned(),
        };
        if let Some(state) = state {
            state.receive(frame);
        }
    }

    /// If the writer has failed, the reader soon finds the peer gone and resets every channel.
    pub fn enqueue(&self, item: Outgoing) {
        _ = self.outbox.send(item);
    }

    pub fn send(&self, id: u64, frame: Frame) {
        self.enqueue(Outgoing::Control(id, frame));
    }

    /// Does nothing if either end has closed the channel already.
    pub fn close_channel(&self, id: u64, error: Option<WireError>) {
        if self.channels().remove(&id).is_some() {
            self.send(id, Frame::Close(error));
        }
    }

    /// Resets every channel. What each has received can still be read.
    pub fn disconnect(&self) {
        let mut channels = self.channels();
        for (_, state) in channels.drain() {
            state.receive(CONNECTION_LOST);
        }
        _ = self.disconnected.set(());
    }

    fn channels(&self) -> MutexGuard<'_, HashMap<u64, Arc<ChannelState>>> {
        self.channels.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
