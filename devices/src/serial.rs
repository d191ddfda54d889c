//! A 16550A serial port.

use std::convert::Infallible;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use vm_superio::serial::NoEvents;

use crate::{DeviceError, Interrupt, lock};

/// A 16550A serial port, with its registers at offsets 0 to 7.
pub struct Serial(Mutex<vm_superio::Serial<InterruptTrigger, NoEvents, Box<dyn Write + Send>>>);

/// A saved [`Serial`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SerialState {
    divisor: [u8; 2],
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    input: Vec<u8>,
}

/// Adapts an [`Interrupt`] to vm-superio's trait.
struct InterruptTrigger(Arc<dyn Interrupt>);

impl vm_superio::Trigger for InterruptTrigger {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.0.trigger();
        Ok(())
    }
}

impl Serial {
    /// A port that writes what the guest sends to `output`, on the vCPU's thread.
    pub fn new(output: Box<dyn Write + Send>, interrupt: Arc<dyn Interrupt>) -> Serial {
        Self(Mutex::new(vm_superio::Serial::new(
            InterruptTrigger(interrupt),
            output,
        )))
    }

    /// Rebuilds a saved port. An interrupt that was pending is raised at once, so the interrupt
    /// controller must be restored first.
    pub fn restore(
        state: &SerialState,
        output: Box<dyn Write + Send>,
        interrupt: Arc<dyn Interrupt>,
    ) -> Result<Serial, DeviceError> {
        let registers = vm_superio::SerialState {
            baud_divisor_low: state.divisor[0],
            baud_divisor_high: state.divisor[1],
            interrupt_enable: state.interrupt_enable,
            interrupt_identification: state.interrupt_identification,
            line_control: state.line_control,
            line_status: state.line_status,
            modem_control: state.modem_control,
            modem_status: state.modem_status,
            scratch: state.scratch,
            in_buffer: state.input.clone(),
        };
        let port = vm_superio::Serial::from_state(
            &registers,
            InterruptTrigger(interrupt),
            NoEvents,
            output,
        )
        .map_err(|_| DeviceError::state("the serial port has more input than its FIFO holds"))?;
        Ok(Self(Mutex::new(port)))
    }

    /// Puts the port back in `state`, as [`restore`](Self::restore) does.
    pub fn rewind(&self, state: &SerialState) -> Result<(), DeviceError> {
        let mut port = lock(&self.0);
        let output = std::mem::replace(port.writer_mut(), Box::new(io::sink()));
        let interrupt = port.interrupt_evt().0.clone();
        std::mem::swap(
            &mut *port,
            &mut lock(&Self::restore(state, output, interrupt)?.0),
        );
        Ok(())
    }

    /// The registers and the input that the guest has yet to read.
    pub fn save(&self) -> SerialState {
        let registers = lock(&self.0).state();
        SerialState {
            divisor: [registers.baud_divisor_low, registers.baud_divisor_high],
            interrupt_enable: registers.interrupt_enable,
            interrupt_identification: registers.interrupt_identification,
            line_control: registers.line_control,
            line_status: registers.line_status,
            modem_control: registers.modem_control,
            modem_status: registers.modem_status,
            scratch: registers.scratch,
            input: registers.in_buffer,
        }
    }

    /// Reads a register.
    pub fn read(&self, offset: u8) -> u8 {
        lock(&self.0).read(offset)
    }

    /// Writes a register. A byte that the output refuses is lost, as on an unplugged line.
    pub fn write(&self, offset: u8, value: u8) {
        let _ = lock(&self.0).write(offset, value);
    }

    /// Gives the guest input, and returns how many bytes fitted in the FIFO.
    pub fn send_input(&self, bytes: &[u8]) -> usize {
        lock(&self.0).enqueue_raw_bytes(bytes).unwrap_or(0)
    }
}
