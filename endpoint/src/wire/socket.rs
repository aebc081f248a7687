//! The Unix sockets of `local://`: abstract, so that they leave no file, and for one user only.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::geteuid;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const FILES_MAX: usize = 8;
const FILES_SPACE: usize = rustix::cmsg_space!(ScmRights(FILES_MAX));

#[derive(Debug)]
pub(super) struct Socket(pub(super) OwnedFd);

impl Socket {
    pub(super) fn new() -> Result<Self> {
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).map(Self)
    }

    pub(super) fn listen(&self, name: &str) -> Result<()> {
        net::bind(&self.0, &address(name)?)?;
        net::listen(&self.0, 4096)
    }

    pub(super) fn accept(&self) -> Result<Self> {
        net::accept_with(&self.0, FLAGS).map(Self)
    }

    pub(super) fn connect(&self, name: &str) -> Result<()> {
        net::connect(&self.0, &address(name)?)?;
        if self.peer_is_this_user() { Ok(()) } else { Err(Errno::ACCESS) }
    }

    /// Anyone can bind or reach an abstract name, so both ends check.
    pub(super) fn peer_is_this_user(&self) -> bool {
        net::sockopt::socket_peercred(&self.0).is_ok_and(|peer| peer.uid == geteuid())
    }

    pub(super) fn send(&self, kind: u8, bytes: &[u8], files: &[OwnedFd]) -> Result<()> {
        let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); FILES_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(files.is_empty() || control.push(SendAncillaryMessage::ScmRights(&files)));
        let kind = [kind];
        let parts = [IoSlice::new(&kind), IoSlice::new(bytes)];
        net::sendmsg(&self.0, &parts, &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// Returns the kind and length of a packet. The peer's close is `PIPE`.
    pub(super) fn receive(
        &self,
        bytes: &mut [u8],
        files: &mut Vec<OwnedFd>,
    ) -> Result<(u8, usize)> {
        let (mut kind, mut space) = ([0], [MaybeUninit::uninit(); FILES_SPACE]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut parts = [IoSliceMut::new(&mut kind), IoSliceMut::new(bytes)];
        let received = net::recvmsg(&self.0, &mut parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                files.extend(received);
            }
        }
        if received.flags.contains(net::ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE);
        }
        Ok((kind[0], received.bytes.checked_sub(1).ok_or(Errno::PIPE)?))
    }
}

fn address(name: &str) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("ringwire/{}/{name}", geteuid().as_raw()).as_bytes())
}
