//! A timer with which the kernel kills this process, even if it is stopped. Its VMs end with it.
#![expect(unsafe_code, reason = "no crate that we use wraps POSIX timers")]

use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, ptr};

use spacelet_server::Watchdog;

struct Timer(libc::timer_t);

// SAFETY: the pointer is only the id of a timer of the whole process.
unsafe impl Send for Timer {}
// SAFETY: the kernel orders calls on one timer.
unsafe impl Sync for Timer {}

/// Its clock also counts the time for which the machine is suspended.
pub fn create() -> io::Result<Watchdog> {
    // SAFETY: all zeros are a valid `sigevent`.
    let mut event: libc::sigevent = unsafe { mem::zeroed() };
    event.sigev_notify = libc::SIGEV_SIGNAL;
    event.sigev_signo = libc::SIGKILL;
    let mut timer = Timer(ptr::null_mut());
    // SAFETY: both pointers are valid during the call.
    if unsafe { libc::timer_create(libc::CLOCK_BOOTTIME, &mut event, &mut timer.0) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(Arc::new(move |time| timer.set(time)))
}

impl Timer {
    fn set(&self, time: Option<Duration>) {
        let timespec = |time: Duration| libc::timespec {
            tv_sec: time.as_secs() as _,
            tv_nsec: time.subsec_nanos().into(),
        };
        // Zero stops the timer.
        let time = time.map_or(Duration::ZERO, |time| time.max(Duration::from_nanos(1)));
        let setting = libc::itimerspec {
            it_interval: timespec(Duration::ZERO),
            it_value: timespec(time),
        };
        // SAFETY: the timer is never deleted, and `setting` is valid during the call.
        unsafe { libc::timer_settime(self.0, 0, &setting, ptr::null_mut()) };
    }
}

#[cfg(test)]
mod tests {
    use std::env;
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use rustix::process::{Signal, getpid, kill_process};

    use super::*;

    const CHILD: &str = "WATCHDOG_TEST_CHILD";

    #[test]
    fn a_stopped_process_is_killed() {
        if env::var_os(CHILD).is_some() {
            create().unwrap()(Some(Duration::from_millis(500)));
            return kill_process(getpid(), Signal::STOP).unwrap();
        }
        let mut child = Command::new(env::current_exe().unwrap());
        let child = child.arg("a_stopped_process_is_killed").env(CHILD, "1");
        assert_eq!(child.output().unwrap().status.signal(), Some(libc::SIGKILL));
    }
}
