//! Linux's 64-bit boot protocol: the kernel, its parameters and the first vCPU's registers.

use std::fs::File;
use std::io::Seek;
use std::os::unix::fs::FileExt;

use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::configurator::linux::LinuxBootConfigurator;
use linux_loader::configurator::{BootConfigurator, BootParams};
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params, setup_header};
use linux_loader::loader::{BzImage, Cmdline, Elf, KernelLoader, load_cmdline};
use spacelet_devices::{MMIO_SIZE, Memory};
use spacelet_error::{During, Error, Result};
use vm_memory::{Bytes, GuestAddress};

use super::layout::*;
use super::{mptable, msrs};
use crate::config::BootConfig;

/// Linux reboots through the keyboard controller, and at once after a panic, which it marks as
/// a warm reboot. That is how [`Platform`](super::Platform) tells the two apart.
const BASE_CMDLINE: &str = "console=ttyS0 reboot=k,panic_warm panic=-1";
const CMDLINE_CAPACITY: usize = 2048;
const PAGE: u64 = 4096;
const E820_RAM: u32 = 1;
const UNKNOWN_LOADER: u8 = 0xff;
const BZIMAGE_64_BIT_ENTRY: u64 = 0x200;

/// Puts the kernel and all that it reads at boot into `memory`, and returns its entry point.
pub(crate) fn load_linux(
    memory: &Memory,
    config: &BootConfig,
    virtio_devices: usize,
) -> Result<u64> {
    let kernel = load_kernel(memory, &config.kernel)?;
    let mut params = boot_params {
        hdr: kernel.header,
        ..boot_params::default()
    };
    params.hdr.type_of_loader = UNKNOWN_LOADER;
    params.hdr.cmd_line_ptr = CMDLINE as u32;
    let low_end = config.memory.min(MMIO_HOLE_START);
    let free_bytes = low_end
        .checked_sub(kernel.end)
        .ok_or_else(|| too_big("the kernel"))?;
    if let Some(initrd) = &config.initrd {
        (params.hdr.ramdisk_image, params.hdr.ramdisk_size) =
            load_initrd(memory, initrd, low_end, free_bytes)?;
    }
    fill_e820_table(&mut params, config.memory);

    let cmdline = cmdline(&config.cmdline, virtio_devices).map_err(|error| {
        Error::invalid("the kernel command line", format!("is refused: {error}"))
    })?;
    write_tables(memory, &params, &cmdline, config.cpus)
        .map_err(std::io::Error::other)
        .during("write the boot parameters")?;
    Ok(kernel.entry)
}

struct LoadedKernel {
    entry: u64,
    end: u64,
    header: setup_header,
}

fn load_kernel(memory: &Memory, mut file: &File) -> Result<LoadedKernel> {
    let mut magic = [0; 4];
    file.read_at(&mut magic, 0).during("read the kernel")?;
    let start = Some(GuestAddress(HIGH_MEMORY));
    let loaded = match &magic {
        b"\x7fELF" => Elf::load(memory, None, &mut file, start),
        _ => BzImage::load(memory, None, &mut file, start),
    }
    .map_err(|error| {
        Error::invalid(
            "the kernel",
            format!("is not a whole x86-64 vmlinux or bzImage that fits in memory ({error})"),
        )
    })?;
    Ok(match loaded.setup_header {
        Some(header) => LoadedKernel {
            entry: loaded.kernel_load.0 + BZIMAGE_64_BIT_ENTRY,
            // A bzImage unpacks itself at its preferred address.
            end: header.pref_address.saturating_add(header.init_size.into()),
            header,
        },
        None => LoadedKernel {
            entry: loaded.kernel_load.0,
            end: loaded.kernel_end,
            header: setup_header {
                boot_flag: 0xaa55,
                header: u32::from_le_bytes(*b"HdrS"),
                ..setup_header::default()
            },
        },
    })
}

/// Loads the initrd just below `end`, and returns its address and size.
fn load_initrd(memory: &Memory, mut file: &File, end: u64, free_bytes: u64) -> Result<(u32, u32)> {
    let size = file.metadata().during("read the initrd")?.len();
    if size.next_multiple_of(PAGE) > free_bytes {
        return Err(too_big("the initrd"));
    }
    let start = end - size.next_multiple_of(PAGE);
    file.rewind().during("read the initrd")?;
    if size > 0 {
        memory
            .read_exact_volatile_from(GuestAddress(start), &mut file, size as usize)
            .map_err(std::io::Error::other)
            .during("read the initrd")?;
    }
    Ok((start as u32, size as u32))
}

fn too_big(what: &str) -> Error {
    Error::invalid(
        what,
        "does not fit in the guest's memory; give the guest more",
    )
}

fn fill_e820_table(params: &mut boot_params, size: u64) {
    let above_base_memory = ram_ranges(size).map(|(start, length)| {
        let usable = start.0.max(HIGH_MEMORY);
        (usable, start.0 + length - usable)
    });
    for (addr, size) in [(0, MP_TABLE)].into_iter().chain(above_base_memory) {
        params.e820_table[usize::from(params.e820_entries)] = boot_e820_entry {
            addr,
            size,
            r#type: E820_RAM,
        };
        params.e820_entries += 1;
    }
}

fn cmdline(extra: &str, virtio_devices: usize) -> linux_loader::cmdline::Result<Cmdline> {
    let mut cmdline = Cmdline::new(CMDLINE_CAPACITY)?;
    cmdline.insert_str(BASE_CMDLINE)?;
    for (address, irq) in (0..virtio_devices).map(virtio_slot) {
        cmdline.add_virtio_mmio_device(MMIO_SIZE, GuestAddress(address), irq.into(), None)?;
    }
    // Last, so that it overrides the above and may end with `-- ARGUMENTS`.
    cmdline.insert_str(extra)?;
    Ok(cmdline)
}

fn write_tables(
    memory: &Memory,
    params: &boot_params,
    cmdline: &Cmdline,
    cpus: u8,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    load_cmdline(memory, GuestAddress(CMDLINE), cmdline)?;
    let zero_page = BootParams::new(params, GuestAddress(ZERO_PAGE));
    LinuxBootConfigurator::write_bootparams(&zero_page, memory)?;
    memory.write_slice(&mptable::build(cpus), GuestAddress(MP_TABLE))?;
    memory.write_obj(GDT_ENTRIES, GuestAddress(GDT))?;

    // The first GiB, mapped to itself in 2 MiB pages.
    const WRITABLE: u64 = 0x3;
    const HUGE: u64 = 0x80;
    let [top, middle, directory] = [0, 1, 2].map(|level| PAGE_TABLES + level * PAGE);
    memory.write_obj(middle | WRITABLE, GuestAddress(top))?;
    memory.write_obj(directory | WRITABLE, GuestAddress(middle))?;
    for index in 0..512 {
        memory.write_obj(
            index << 21 | HUGE | WRITABLE,
            GuestAddress(directory + index * 8),
        )?;
    }
    Ok(())
}

/// The protocol wants flat code at selector 0x10 and flat data at 0x18.
const GDT_ENTRIES: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

fn flat_segment(index: usize) -> kvm_segment {
    let descriptor = GDT_ENTRIES[index];
    let flag = |bit: u32| (descriptor >> bit & 1) as u8;
    kvm_segment {
        limit: u32::MAX,
        selector: index as u16 * 8,
        type_: (descriptor >> 40 & 0xf) as u8,
        s: flag(44),
        present: flag(47),
        l: flag(53),
        db: flag(54),
        g: flag(55),
        ..kvm_segment::default()
    }
}

/// Sets up the vCPUs: the first starts at `entry` in long mode, and the rest wait for it.
pub(crate) fn set_boot_registers(vcpus: &[VcpuFd], entry: u64) -> Result<()> {
    const PROTECTED_AND_PAGED: u64 = 0x8000_0031;
    const PAE: u64 = 0x20;
    const LONG_MODE: u64 = 0x500;

    vcpus.iter().try_for_each(msrs::set_firmware_msrs)?;
    let first = &vcpus[0];
    let mut sregs = first.get_sregs().during("read a vCPU's registers")?;
    sregs.cs = flat_segment(2);
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [flat_segment(3); 5];
    sregs.gdt = kvm_dtable {
        base: GDT,
        limit: size_of_val(&GDT_ENTRIES) as u16 - 1,
        ..kvm_dtable::default()
    };
    sregs.idt = kvm_dtable::default();
    sregs.cr0 = PROTECTED_AND_PAGED;
    sregs.cr3 = PAGE_TABLES;
    sregs.cr4 = PAE;
    sregs.efer = LONG_MODE;
    first.set_sregs(&sregs).during("enter long mode")?;
    let regs = kvm_regs {
        rip: entry,
        rsp: STACK_TOP,
        rsi: ZERO_PAGE,
        rflags: 2,
        ..kvm_regs::default()
    };
    first.set_regs(&regs).during("set a vCPU's registers")
}
