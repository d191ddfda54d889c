//! One virtio-blk request.

use std::io::{self, ErrorKind};

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};

use super::disk::{Disk, SECTOR_SIZE};
use crate::DeviceError;
use crate::virtio::{Buffers, Chain, QUEUE_SIZE};

/// The header and the status take a descriptor each.
pub const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
pub const MAX_SEGMENT_LEN: u32 = 128 << 10;
const MAX_DATA_LEN: usize = (MAX_SEGMENTS * MAX_SEGMENT_LEN) as usize;
const HEADER_LEN: usize = 16;

/// A disk's serial number, padded with zeros.
pub type SerialNumber = [u8; VIRTIO_BLK_ID_BYTES as usize];

pub struct Request<'a> {
    kind: u32,
    sector: u64,
    from_guest: Buffers<'a>,
    to_guest: Buffers<'a>,
    status: Buffers<'a>,
}

impl<'a> Request<'a> {
    pub fn parse(chain: &Chain<'a>) -> Result<Self, DeviceError> {
        let header = chain
            .readable
            .header::<HEADER_LEN>()
            .map(u128::from_le_bytes)
            .ok_or(DeviceError::Request(
                "a block request without a whole header",
            ))?;
        let status_offset = chain
            .writable
            .len()
            .checked_sub(1)
            .ok_or(DeviceError::Request(
                "a block request with no room for a status",
            ))?;
        Ok(Self {
            kind: header as u32,
            sector: (header >> 64) as u64,
            from_guest: chain.readable.after(HEADER_LEN),
            to_guest: chain.writable.part(0..status_offset),
            status: chain.writable.after(status_offset),
        })
    }

    pub fn data_len(&self) -> usize {
        self.from_guest.len() + self.to_guest.len()
    }

    /// Executes the request, and returns how many bytes it wrote to the guest.
    pub fn execute(&self, disk: &mut Disk, id: &SerialNumber) -> Result<usize, DeviceError> {
        let (status, filled) = match self.transfer(disk, id) {
            Ok(filled) => (VIRTIO_BLK_S_OK, filled),
            // Linux writes dirty pages back long after a program's `write`, and drops them if that
            // fails. An I/O error would lose data silently, so a host error ends the VM instead.
            Err(error) if self.kind == VIRTIO_BLK_T_OUT && error.raw_os_error().is_some() => {
                return Err(DeviceError::Storage(error));
            }
            Err(error) if error.kind() == ErrorKind::Unsupported => (VIRTIO_BLK_S_UNSUPP, 0),
            Err(_) => (VIRTIO_BLK_S_IOERR, 0),
        };
        self.status.copy_from(&[status as u8]);
        Ok(filled + 1)
    }

    fn transfer(&self, disk: &mut Disk, id: &SerialNumber) -> io::Result<usize> {
        match self.kind {
            VIRTIO_BLK_T_IN => disk
                .read(self.offset(&self.to_guest)?, &self.to_guest)
                .map(|()| self.to_guest.len()),
            VIRTIO_BLK_T_OUT => disk
                .write(self.offset(&self.from_guest)?, &self.from_guest)
                .map(|()| 0),
            // The top layer is discarded with the VM, so there is nothing to make durable.
            VIRTIO_BLK_T_FLUSH => Ok(0),
            VIRTIO_BLK_T_GET_ID => {
                self.to_guest.copy_from(id);
                Ok(id.len().min(self.to_guest.len()))
            }
            _ => Err(ErrorKind::Unsupported.into()),
        }
    }

    /// The request's byte offset on the disk. Fails unless `data` is whole sectors, within the size
    /// limit, and the request's only data.
    fn offset(&self, data: &Buffers) -> io::Result<u64> {
        let len = data.len();
        if len != self.data_len() || len > MAX_DATA_LEN || !len.is_multiple_of(SECTOR_SIZE as usize)
        {
            return Err(ErrorKind::InvalidInput.into());
        }
        self.sector
            .checked_mul(SECTOR_SIZE)
            .ok_or(ErrorKind::InvalidInput.into())
    }
}
