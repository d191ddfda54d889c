//! Assembles a guest with no kernel: a list of stores to memory and to the devices' registers.

pub const VSOCK: u32 = 0xd000_0000;
pub const ROOT_DISK: u32 = VSOCK + 0x1000;
pub const OWN_DISK: u32 = VSOCK + 0x2000;
pub const QUEUE_SIZE: u32 = 0x38;
pub const NOTIFY: u32 = 0x50;
pub const STATUS: u32 = 0x70;
pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;
pub const RECEIVE: u32 = 0;
pub const TRANSMIT: u32 = 1;

/// An address, a length, flags, and the index of the next descriptor.
pub type Descriptor = (u64, u32, u16, u16);

pub struct Guest {
    code: Vec<u8>,
    /// The first free byte of memory.
    next_free: u32,
}

#[derive(Clone, Copy)]
pub struct Queue {
    device: u32,
    index: u32,
    pub size: u32,
    pub table: u32,
    pub available: u32,
    pub used: u32,
    offered: u16,
    next_descriptor: u16,
}

impl Guest {
    pub fn new() -> Self {
        let mut guest = Self {
            code: Vec::new(),
            next_free: 16 << 20,
        };
        // The boot's page tables hold the first GiB. This maps the devices' 2 MiB too.
        let directory = guest.reserve(4096);
        guest.store(directory + (VSOCK >> 21 & 511) * 8, VSOCK | 0x83);
        guest.store(0xa000 + 3 * 8, directory | 3);
        guest
    }

    /// Its code, which ends by resetting the machine if `resets`, and else by sleeping.
    pub fn finish(mut self, resets: bool) -> Vec<u8> {
        if resets {
            self.code.extend([0xb0, 0xfe, 0xe6, 0x64]); // mov al, 0xfe; out 0x64, al
        }
        self.code.extend([0xf4, 0xeb, 0xfd]); // sleep: hlt; jmp sleep
        self.code
    }

    /// Adds an instruction that operates on `address`, which it finds in `rdi`.
    fn emit_at(&mut self, address: u32, instruction: &[&[u8]]) {
        self.code.push(0xbf); // mov edi, address
        self.code.extend(address.to_le_bytes());
        self.code.extend(instruction.concat());
    }

    pub fn store(&mut self, address: u32, value: u32) {
        self.emit_at(address, &[&[0xc7, 0x07], &value.to_le_bytes()]); // mov dword [rdi], value
    }

    fn store_half(&mut self, address: u32, value: u16) {
        self.emit_at(address, &[&[0x66, 0xc7, 0x07], &value.to_le_bytes()]); // mov word [rdi], value
    }

    /// Triple-faults unless the byte is as expected.
    pub fn expect(&mut self, address: u32, byte: u8) {
        self.emit_at(address, &[&[0x80, 0x3f, byte, 0x74, 0x02, 0x0f, 0x0b]]); // cmp; je over; ud2
    }

    /// Runs what `body` adds until the device has finished all that `queue` offers.
    pub fn until_used(&mut self, queue: &Queue, body: impl FnOnce(&mut Self)) {
        let start = self.code.len();
        body(self);
        self.emit_at(
            queue.used + 2,
            &[&[0x66, 0x81, 0x3f], &queue.offered.to_le_bytes()],
        ); // cmp word
        let back = start as i32 - (self.code.len() as i32 + 6);
        self.code.extend([0x0f, 0x85]); // jne start
        self.code.extend(back.to_le_bytes());
    }

    /// Zeroed memory.
    pub fn reserve(&mut self, length: u32) -> u32 {
        let start = self.next_free;
        self.next_free += length.next_multiple_of(16);
        start
    }

    pub fn write(&mut self, address: u32, bytes: &[u8]) {
        for (word, offset) in bytes.chunks(4).zip((0..).step_by(4)) {
            let value = word
                .iter()
                .rev()
                .fold(0, |all, &byte| all << 8 | u32::from(byte));
            self.store(address + offset, value);
        }
    }

    pub fn place(&mut self, bytes: &[u8]) -> u32 {
        let address = self.reserve(bytes.len() as u32);
        self.write(address, bytes);
        address
    }

    /// Starts a device's `N` queues, with settings that `edit` may make invalid.
    pub fn start<const N: usize>(&mut self, device: u32, edit: impl Fn(&mut Queue)) -> [Queue; N] {
        const INDIRECT_AND_EVENT_IDX: u32 = 3 << 28;
        let features = [
            (0x24, 0),
            (0x20, INDIRECT_AND_EVENT_IDX),
            (0x24, 1),
            (0x20, 1),
        ];
        for (register, value) in [(STATUS, 3)]
            .into_iter()
            .chain(features)
            .chain([(STATUS, 11)])
        {
            self.store(device + register, value);
        }
        let queues = std::array::from_fn(|index| {
            let [table, available, used] = [(); 3].map(|()| self.reserve(4096));
            let index = index as u32;
            let mut queue = Queue {
                device,
                index,
                size: 256,
                table,
                available,
                used,
                offered: 0,
                next_descriptor: 0,
            };
            edit(&mut queue);
            let values = [
                index,
                queue.size,
                queue.table,
                queue.available,
                queue.used,
                1,
            ];
            for (register, value) in [0x30, QUEUE_SIZE, 0x80, 0x90, 0xa0, 0x44]
                .into_iter()
                .zip(values)
            {
                self.store(device + register, value);
            }
            queue
        });
        self.store(device + STATUS, 15);
        queues
    }

    /// Offers descriptors as they are, with `next` counted from the first, and notifies the device.
    pub fn offer_raw(&mut self, queue: &mut Queue, descriptors: &[Descriptor]) {
        if usize::from(queue.next_descriptor) + descriptors.len() > 256 {
            queue.next_descriptor = 0;
        }
        let head = queue.next_descriptor;
        self.write(
            queue.table + u32::from(head) * 16,
            &table(descriptors, head),
        );
        queue.next_descriptor += descriptors.len() as u16;
        self.store_half(
            queue.available + 4 + u32::from(queue.offered % 256) * 2,
            head,
        );
        self.announce(queue, 1);
    }

    /// Claims to have offered `count` more chains.
    pub fn announce(&mut self, queue: &mut Queue, count: u16) {
        queue.offered += count;
        self.store_half(queue.available + 2, queue.offered);
        self.store(queue.device + NOTIFY, queue.index);
    }

    /// Offers one well-formed chain of buffers, each an address, a length and flags.
    pub fn offer(&mut self, queue: &mut Queue, buffers: &[(u32, u32, u16)]) {
        let link = |(&(address, length, flags), next): (&(u32, u32, u16), u16)| {
            let more = u16::from(usize::from(next) < buffers.len()) * NEXT;
            (address.into(), length, flags | more, next)
        };
        self.offer_raw(queue, &Vec::from_iter(buffers.iter().zip(1..).map(link)));
    }
}

pub fn table(descriptors: &[Descriptor], first: u16) -> Vec<u8> {
    let bytes = |&(address, length, flags, next): &Descriptor| {
        let rest = u64::from(length) | u64::from(flags) << 32 | u64::from(first + next) << 48;
        [address.to_le_bytes(), rest.to_le_bytes()].concat()
    };
    descriptors.iter().flat_map(bytes).collect()
}

/// A vsock packet from the guest.
#[derive(Clone, Copy)]
pub struct Packet {
    pub from_port: u32,
    pub to_port: u32,
    pub length: u32,
    pub operation: u16,
    pub flags: u32,
    pub window: u32,
    pub read: u32,
}

impl Packet {
    /// Asks for the control connection.
    pub const CONNECT: Self = Self {
        from_port: 7,
        to_port: 1,
        length: 0,
        operation: 1,
        flags: 0,
        window: 1 << 16,
        read: 0,
    };
    pub const DATA: Self = Self {
        operation: 5,
        ..Self::CONNECT
    };
    pub const SHUTDOWN: Self = Self {
        operation: 4,
        ..Self::CONNECT
    };

    pub fn header(self) -> Vec<u8> {
        let kind = 1 | u32::from(self.operation) << 16;
        let words = [
            3,
            0,
            2,
            0,
            self.from_port,
            self.to_port,
            self.length,
            kind,
            self.flags,
            self.window,
            self.read,
        ];
        words.map(u32::to_le_bytes).concat()
    }
}

/// The vsock, with a control connection that is open and no receive buffer left.
pub struct Socket<'a> {
    pub guest: &'a mut Guest,
    pub receive: Queue,
    pub transmit: Queue,
}

impl<'a> Socket<'a> {
    pub fn connect(guest: &'a mut Guest) -> Self {
        let queues: [_; 3] = guest.start(VSOCK, |_| {});
        let mut socket = Self {
            guest,
            receive: queues[RECEIVE as usize],
            transmit: queues[TRANSMIT as usize],
        };
        socket.send(Packet::CONNECT, &[]);
        socket.expect(2);
        socket
    }

    /// Waits for the next packet, which must have this operation.
    pub fn expect(&mut self, operation: u8) {
        let buffer = self.guest.reserve(4096);
        self.guest
            .offer(&mut self.receive, &[(buffer, 4096, WRITE)]);
        self.guest.until_used(&self.receive, |_| {});
        self.guest.expect(buffer + 30, operation);
    }

    /// With no payload given, the packet's length is left as it is.
    pub fn send(&mut self, packet: Packet, payload: &[u8]) {
        let length = packet.length.max(payload.len() as u32);
        let bytes = [&Packet { length, ..packet }.header(), payload].concat();
        let address = self.guest.place(&bytes);
        self.guest
            .offer(&mut self.transmit, &[(address, bytes.len() as u32, 0)]);
    }

    /// Sends one frame of guest-init's protocol.
    pub fn say(&mut self, body: &[u8]) {
        self.send(
            Packet::DATA,
            &[&(body.len() as u32).to_le_bytes(), body].concat(),
        );
    }
}
