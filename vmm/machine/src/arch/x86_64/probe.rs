//! Guests of a few instructions, which start the way a kernel does.

use std::ops::Range;

use super::layout::HIGH_MEMORY;

/// Reboots if KVM can run what Linux needs. A software KVM stops at one of these instead.
#[rustfmt::skip]
pub(crate) const KVM_CHECK: &[u8] = &[
    0xbf, 0x00, 0x10, 0x00, 0x00,             // mov edi, 0x1000    ; zeroed memory, for an IDT
    0xf0, 0x48, 0x0f, 0xc7, 0x0f,             // lock cmpxchg16b [rdi]
    0x48, 0x8d, 0x05, 0x1d, 0x00, 0x00, 0x00, // lea rax, [done]
    0x66, 0x89, 0x47, 0x30,                   // mov [rdi+0x30], ax ; gate 3: low half of `done`,
    0xc7, 0x47, 0x32, 0x10, 0x00, 0x00, 0x8e, // mov dword [rdi+0x32], 0x8e000010 ; selector, type,
    0xc1, 0xe8, 0x10,                         // shr eax, 16
    0x66, 0x89, 0x47, 0x36,                   // mov [rdi+0x36], ax ; and high half
    0x57,                                     // push rdi
    0x66, 0x6a, 0x7f,                         // push word 0x7f
    0x0f, 0x01, 0x1c, 0x24,                   // lidt [rsp]
    0xcc,                                     // int3
    0x0f, 0x0b,                               // ud2
    0xb0, 0xfe,                               // done: mov al, 0xfe
    0xe6, 0x64,                               // out 0x64, al       ; reset
];

/// Turns on the x2APIC and kvm-clock as Linux does, then causes exits until kvm-clock says that
/// it was paused. After one more exit it halts, and leaves the CPU to others. It stands in for Linux
/// when timing a restore on a KVM that can't run Linux.
#[rustfmt::skip]
pub const RESTORE_TIMING: &[u8] = &[
    0x31, 0xd2,                   // xor edx, edx
    0xb9, 0x1b, 0x00, 0x00, 0x00, // mov ecx, APIC_BASE
    0xb8, 0x00, 0x0d, 0xe0, 0xfe, // mov eax, 0xfee00d00
    0x0f, 0x30,                   // wrmsr
    0xb9, 0x01, 0x4d, 0x56, 0x4b, // mov ecx, KVM_SYSTEM_TIME
    0xb8, 0x01, 0x10, 0x00, 0x00, // mov eax, 0x1001
    0x0f, 0x30,                   // wrmsr
    0xe6, 0x80,                   // again: out 0x80, al
    0xbf, 0x1d, 0x10, 0x00, 0x00, // mov edi, 0x101d    ; the clock's flags
    0xf6, 0x07, 0x02,             // test byte [rdi], PVCLOCK_GUEST_STOPPED
    0x74, 0xf4,                   // jz again
    0xe6, 0x80,                   // out 0x80, al
    0xf4,                         // sleep: hlt
    0xeb, 0xfd,                   // jmp sleep
];

/// The pages, by their numbers, of which [`with_working_set`] writes every [`PAGE_STRIDE`]th.
pub const WRITTEN_PAGES: Range<u32> = 0x400..0x400 + 380 * PAGE_STRIDE;
/// The same for those that it only reads.
pub const READ_PAGES: Range<u32> = WRITTEN_PAGES.end..WRITTEN_PAGES.end + 400 * PAGE_STRIDE;
/// It keeps the pages apart, as a real program's are.
pub const PAGE_STRIDE: u32 = 4;

/// As [`RESTORE_TIMING`], but after a pause it uses as many pages as Python's `print` does, and
/// then reboots. It crashes if a page has lost what was written to it before the pause.
#[rustfmt::skip]
pub fn with_working_set() -> Vec<u8> {
    const FILL: &[u8] = &[0x89, 0x3f];          // mov [rdi], edi
    const CHECK: &[u8] = &[
        0x39, 0x3f,                             // cmp [rdi], edi
        0x74, 0x02,                             // je past the next
        0x0f, 0x0b,                             // ud2
    ];
    const REBOOT: &[u8] = &[0xb0, 0xfe, 0xe6, 0x64]; // mov al, 0xfe; out 0x64, al
    const SLEEP_LENGTH: usize = 3;
    let (until_paused, sleep) = RESTORE_TIMING.split_at(RESTORE_TIMING.len() - SLEEP_LENGTH);
    [
        &for_each_page(WRITTEN_PAGES.start..READ_PAGES.end, FILL),
        until_paused,
        &for_each_page(WRITTEN_PAGES, FILL),
        &for_each_page(READ_PAGES, CHECK),
        REBOOT,
        sleep,
    ]
    .concat()
}

/// Runs `body` with `rdi` at every [`PAGE_STRIDE`]th of `pages`.
#[rustfmt::skip]
fn for_each_page(pages: Range<u32>, body: &[u8]) -> Vec<u8> {
    const LOOP_LENGTH: u8 = 14;
    let address = |page: u32| (page << 12).to_le_bytes();
    let back = (LOOP_LENGTH + body.len() as u8).wrapping_neg();
    [
        [0xbf].as_slice(), &address(pages.start), // mov edi, START
        body,                                     // again: BODY
        &[0x81, 0xc7], &address(PAGE_STRIDE),     // add edi, STRIDE
        &[0x81, 0xff], &address(pages.end),       // cmp edi, END
        &[0x72, back],                            // jb again
    ]
    .concat()
}

/// Counts in a register and in memory, with an exit for each step. It crashes if the two differ.
#[rustfmt::skip]
pub const COUNTER: &[u8] = &[
    0x31, 0xdb,                   // xor ebx, ebx
    0xbf, 0x00, 0x10, 0x00, 0x00, // mov edi, 0x1000    ; zeroed memory
    0x39, 0x1f,                   // again: cmp [rdi], ebx
    0x75, 0x08,                   // jne crash
    0xff, 0xc3,                   // inc ebx
    0x89, 0x1f,                   // mov [rdi], ebx
    0xe6, 0x80,                   // out 0x80, al
    0xeb, 0xf4,                   // jmp again
    0x0f, 0x0b,                   // crash: ud2
];

/// Wraps `code` in an ELF file that loads it at 1 MiB and starts at its first byte.
pub fn elf(code: &[u8]) -> Vec<u8> {
    const HEADER: u16 = 64;
    const SEGMENT_HEADER: u16 = 56;
    const EXECUTABLE: u16 = 2;
    const X86_64: u16 = 62;
    let u16s = |values: &[u16]| Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
    let u64s = |values: &[u64]| Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
    let offset = u64::from(HEADER + SEGMENT_HEADER);
    let size = code.len() as u64;
    [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".as_slice(),
        &u16s(&[EXECUTABLE, X86_64, 1, 0]),
        &u64s(&[HIGH_MEMORY, HEADER.into(), 0]),
        &u16s(&[0, 0, HEADER, SEGMENT_HEADER, 1, 0, 0, 0]),
        // One loadable, readable, executable segment.
        &u16s(&[1, 0, 5, 0]),
        &u64s(&[offset, HIGH_MEMORY, HIGH_MEMORY, size, size, 1]),
        code,
    ]
    .concat()
}
