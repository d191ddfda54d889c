//! Messages on the serial console.

use std::fmt::Display;
use std::io::Write;

use rustix::system::{RebootCommand, reboot};

/// Prints one line.
pub fn log(message: impl Display) {
    let line = format!("guest-init: {message}\n");
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Shuts the guest down, with `reason` as the console's last line.
pub fn fatal(reason: impl Display) -> ! {
    log(reason);
    // Waits until the serial port has sent the line.
    let _ = rustix::termios::tcdrain(rustix::stdio::stderr());
    let _ = reboot(RebootCommand::Restart);
    std::process::abort()
}
