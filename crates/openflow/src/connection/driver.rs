//! The task that owns a switch's socket.
//!
//! It never waits for a caller, and it reads while it writes: OVS stops reading from a peer that
//! leaves its replies unread.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::session::{Command, Session};
use crate::Error;

const READ_SIZE: usize = 16 * 1024;
const QUEUED_COMMANDS: usize = 2;

/// The way to the task. Dropping it closes the connection.
#[derive(Debug)]
pub struct DriverHandle {
    commands: mpsc::Sender<Command>,
    pub ending: Ending,
}

/// Why the connection ended, once it has. The first reason stays.
#[derive(Clone, Debug, Default)]
pub struct Ending(watch::Sender<Option<Error>>);

impl Ending {
    pub fn set(&self, reason: Error) {
        self.0.send_modify(|slot| {
            slot.get_or_insert(reason);
        });
    }

    pub async fn wait(&self) -> Error {
        let mut receiver = self.0.subscribe();
        let reason = receiver.wait_for(Option::is_some).await.ok();
        reason.and_then(|r| r.clone()).unwrap_or(Error::Closed)
    }
}

impl DriverHandle {
    pub async fn send(&self, command: Command) -> Result<(), Error> {
        match self.commands.send(command).await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.ending.wait().await),
        }
    }
}

impl Drop for DriverHandle {
    fn drop(&mut self) {
        self.ending.set(Error::Closed);
    }
}

pub fn spawn(stream: TcpStream, probe: Option<Duration>) -> DriverHandle {
    let (commands, inbox) = mpsc::channel(QUEUED_COMMANDS);
    let ending = Ending::default();
    let driver = DriverHandle {
        commands,
        ending: ending.clone(),
    };
    tokio::spawn(async move {
        tokio::select! {
            biased;
            _ = ending.wait() => {}
            Err(reason) = serve(stream, inbox, probe) => ending.set(reason),
        }
    });
    driver
}

async fn serve(
    mut stream: TcpStream,
    mut inbox: mpsc::Receiver<Command>,
    probe: Option<Duration>,
) -> Result<std::convert::Infallible, Error> {
    let (mut reader, mut writer) = stream.split();
    let mut session = Session::new();
    let mut received = Vec::new();
    let patience = probe.unwrap_or(Duration::MAX);
    let mut silence = std::pin::pin!(sleep(patience));
    let mut probed = false;
    loop {
        received.reserve(READ_SIZE);
        tokio::select! {
            // The timer is last, so that a stall of our own is not blamed on the switch.
            biased;
            written = writer.write(&session.unsent), if !session.unsent.is_empty() => {
                session.unsent.drain(..written?);
            }
            command = inbox.recv(), if session.takes_commands() => {
                session.obey(command.ok_or(Error::Closed)?);
            }
            read = reader.read_buf(&mut received) => {
                if read? == 0 {
                    return Err(Error::Disconnected);
                }
                session.consume(&mut received)?;
                probed = false;
                silence.set(sleep(patience));
            }
            () = &mut silence, if probe.is_some() => {
                if probed {
                    return Err(Error::Silent(patience));
                }
                session.probe();
                probed = true;
                silence.set(sleep(patience));
            }
        }
    }
}
