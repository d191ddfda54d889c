//! The serial port.

use std::io::{self, Read};
use std::sync::Arc;

use serde_json::json;
use spacelet_devices::{DeviceError, Serial};

use crate::host::{Line, edited, stored};

const DATA: u8 = 0;
const INTERRUPT_ENABLE: u8 = 1;
const LINE_STATUS: u8 = 5;
const SCRATCH: u8 = 7;

#[test]
fn every_byte_value_reaches_the_output() {
    let (mut reader, writer) = io::pipe().unwrap();
    let serial = Serial::new(Box::new(writer), Arc::<Line>::default());
    (0..=255).for_each(|byte| serial.write(DATA, byte));
    drop(serial);
    let mut output = Vec::new();
    reader.read_to_end(&mut output).unwrap();
    assert_eq!(output, Vec::from_iter(0..=255));
}

#[test]
fn a_broken_output_does_not_stall_the_guest() {
    let line = Arc::<Line>::default();
    let serial = Serial::new(Box::new(io::Cursor::new([0; 0])), line.clone());
    serial.write(INTERRUPT_ENABLE, 2);
    serial.read(2);
    line.take();
    serial.write(DATA, b'x');
    assert_eq!(line.take(), 1);
    assert_ne!(serial.read(LINE_STATUS) & 0x20, 0);
}

#[test]
fn input_is_bounded_interrupts_and_survives_a_restore() {
    let line = Arc::<Line>::default();
    let serial = Serial::new(Box::new(io::sink()), line.clone());
    serial.write(INTERRUPT_ENABLE, 1);
    serial.write(SCRATCH, 0x5a);
    let input = Vec::from_iter(0..100);
    assert_eq!(serial.send_input(&input), 64);
    assert_eq!(serial.send_input(&input), 0);
    assert_eq!(line.take(), 1);

    let state = stored(&serial.save());
    let serial = Serial::restore(&state, Box::new(io::sink()), line.clone()).unwrap();
    assert_eq!((line.take(), serial.read(SCRATCH)), (1, 0x5a));
    let next = || (serial.read(LINE_STATUS) & 1 != 0).then(|| serial.read(DATA));
    assert_eq!(Vec::from_iter(std::iter::from_fn(next)), input[..64]);

    let overfull = edited(&state, "/input", json!(input));
    let result = Serial::restore(&overfull, Box::new(io::sink()), line);
    assert!(matches!(result, Err(DeviceError::State(_))));
}
