//! Raw frames on an interface, by packet socket.

use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::ifaddrs::getifaddrs;
use nix::libc;
use nix::sys::socket::{
    self, AddressFamily, ControlMessageOwned, LinkAddr, MsgFlags, SockFlag, SockProtocol, SockType,
    sockopt,
};

use crate::frame::Frame;
use crate::namespace::Namespace;
use crate::wait::wait_for;

const BUFFER_BYTES: usize = 8 << 20;
const MOST_FRAMES: usize = 100_000;
/// A first frame can be lost to address resolution in the underlay, so one round proves little.
const CONTROL_ROUNDS: usize = 5;

/// A guest's interface, or the far end of a hypervisor's cable.
#[derive(Clone)]
pub struct Nic {
    /// None for the controller's own.
    namespace: Option<Arc<Namespace>>,
    name: String,
}

impl Nic {
    pub(crate) fn new(namespace: Option<Arc<Namespace>>, name: String) -> Self {
        Self { namespace, name }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn send(&self, frame: &Frame) -> Result<()> {
        self.capture()?.send(frame)
    }

    /// Starts to record the frames that arrive.
    pub fn capture(&self) -> Result<Capture> {
        let open = || Capture::open(&self.name);
        match &self.namespace {
            Some(namespace) => namespace.enter(open),
            None => open(),
        }
    }

    /// Has `from` send a frame until it arrives here, and returns it as it arrived.
    pub fn receives(&self, from: &Nic, frame: &Frame) -> Result<Frame> {
        let (mut capture, sender) = (self.capture()?, from.capture()?);
        wait_for(&format!("{frame:02x?} to arrive"), || {
            sender.send(frame)?;
            let mut frames = capture.frames()?.iter();
            Ok(frames.find(|arrived| arrived.carries(frame)).cloned())
        })
    }

    /// Shows that a frame does not arrive here, by a control frame that does. Each is given with
    /// its sender; they are sent in turn until the control has arrived several times.
    pub fn never_receives(&self, forbidden: (&Nic, &Frame), control: (&Nic, &Frame)) -> Result<()> {
        let mut capture = self.capture()?;
        let senders = [forbidden.0.capture()?, control.0.capture()?];
        wait_for(&format!("the control {:02x?} to arrive", control.1), || {
            senders[0].send(forbidden.1)?;
            senders[1].send(control.1)?;
            let frames = capture.frames()?;
            let count = |sent| frames.iter().filter(|frame| frame.carries(sent)).count();
            ensure!(
                count(forbidden.1) == 0,
                "the forbidden {:02x?} arrived",
                forbidden.1
            );
            Ok((count(control.1) >= CONTROL_ROUNDS).then_some(()))
        })
    }
}

/// The frames that have arrived on an interface since [`Nic::capture`].
pub struct Capture {
    socket: OwnedFd,
    frames: Vec<Frame>,
}

impl Capture {
    fn open(interface: &str) -> Result<Self> {
        let socket = packet_socket(interface, BUFFER_BYTES, |socket| {
            enable(socket, libc::PACKET_AUXDATA)?;
            enable(socket, libc::PACKET_IGNORE_OUTGOING)
        })?;
        let capture = Self {
            socket,
            frames: Vec::new(),
        };
        // Until it was bound, the socket heard every interface.
        for _ in 0..MOST_FRAMES {
            if capture.receive()?.is_none() {
                break;
            }
        }
        Ok(capture)
    }

    /// Sends a frame out of the interface. For many frames this is quicker than [`Nic::send`].
    pub fn send(&self, frame: &Frame) -> Result<()> {
        socket::send(self.socket.as_raw_fd(), &frame.0, MsgFlags::empty())?;
        Ok(())
    }

    /// All frames so far.
    pub fn frames(&mut self) -> Result<&[Frame]> {
        while let Some(frame) = self.receive()? {
            ensure!(
                self.frames.len() < MOST_FRAMES,
                "too many frames: is there a loop?"
            );
            self.frames.push(frame);
        }
        Ok(&self.frames)
    }

    /// Waits for a frame that `wanted` accepts, unless one has arrived already.
    pub fn wait_for(&mut self, what: &str, wanted: impl Fn(&Frame) -> bool) -> Result<Frame> {
        wait_for(what, || {
            Ok(self.frames()?.iter().find(|frame| wanted(frame)).cloned())
        })
    }

    fn receive(&self) -> Result<Option<Frame>> {
        let mut bytes = vec![0; 16384];
        let mut buffers = [IoSliceMut::new(&mut bytes)];
        let mut control = nix::cmsg_space!(libc::tpacket_auxdata);
        let (fd, flags) = (self.socket.as_raw_fd(), MsgFlags::empty());
        let message = match socket::recvmsg::<LinkAddr>(fd, &mut buffers, Some(&mut control), flags)
        {
            Err(Errno::EAGAIN) => return Ok(None),
            received => received?,
        };
        let tag = message.cmsgs()?.find_map(|message| match message {
            ControlMessageOwned::Unknown(auxiliary) => removed_tag(&auxiliary.data_bytes),
            _ => None,
        });
        let length = message.bytes;
        let frame = Frame(bytes[..length].to_vec());
        Ok(Some(match tag {
            Some((protocol, control)) => frame.with_tag(protocol, control),
            None => frame,
        }))
    }
}

/// A socket for all frames on an interface of this thread's namespace. It never blocks.
pub fn packet_socket(
    interface: &str,
    buffer_bytes: usize,
    set_options: impl FnOnce(&OwnedFd) -> nix::Result<()>,
) -> Result<OwnedFd> {
    let address = getifaddrs()?
        .filter(|found| found.interface_name == interface)
        .find_map(|found| found.address?.as_link_addr().copied())
        .with_context(|| format!("there is no interface {interface}"))?;
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket::socket(
        AddressFamily::Packet,
        SockType::Raw,
        flags,
        SockProtocol::EthAll,
    )?;
    socket::setsockopt(&socket, sockopt::RcvBufForce, &buffer_bytes)?;
    set_options(&socket)?;
    socket::bind(socket.as_raw_fd(), &address)?;
    Ok(socket)
}

/// The kernel takes the outer VLAN tag off a frame, and passes it in a `tpacket_auxdata`.
fn removed_tag(data: &[u8]) -> Option<(u16, u16)> {
    use std::mem::offset_of;
    let word = |offset: usize| Some(u16::from_ne_bytes(*data.get(offset..)?.first_chunk()?));
    let status = u32::from_ne_bytes(*data.first_chunk()?);
    (status & libc::TP_STATUS_VLAN_VALID != 0).then_some((
        word(offset_of!(libc::tpacket_auxdata, tp_vlan_tpid))?,
        word(offset_of!(libc::tpacket_auxdata, tp_vlan_tci))?,
    ))
}

/// Switches on a packet socket option; nix wraps none of them.
#[allow(unsafe_code)]
fn enable(socket: &OwnedFd, option: libc::c_int) -> nix::Result<()> {
    let on: libc::c_int = 1;
    let (value, size) = ((&raw const on).cast(), size_of_val(&on) as libc::socklen_t);
    // SAFETY: the socket is open, and the pointer and size are those of a live integer.
    let result =
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, option, value, size) };
    Errno::result(result).map(drop)
}
