//! Splits a message into bytes and descriptors, and joins them again.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{io, vec};

use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A message, or a field of one, that can be sent.
pub trait Encode {
    /// Appends the value's bytes and descriptors to `encoder`.
    fn encode<'a>(&'a self, encoder: &mut Encoder<'a>) -> io::Result<()>;
}

/// A message, or a field of one, that can be received.
pub trait Decode: Sized {
    /// Takes the value's bytes and descriptors from `decoder`.
    fn decode(decoder: &mut Decoder<'_>) -> io::Result<Self>;
}

/// The parts of a message that is being sent.
#[derive(Debug, Default)]
pub struct Encoder<'a> {
    /// The message's body.
    pub bytes: Vec<u8>,
    pub(super) descriptors: Vec<BorrowedFd<'a>>,
}

impl Encoder<'_> {
    pub(crate) fn put(&mut self, value: &impl Serialize) -> io::Result<()> {
        postcard::to_io(value, &mut self.bytes).map_err(io::Error::other)?;
        Ok(())
    }
}

/// The parts of a received message that no field has taken yet.
#[derive(Debug)]
pub struct Decoder<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) descriptors: vec::IntoIter<OwnedFd>,
    /// Whether the kernel dropped descriptors, as it does when the receiver has too many open.
    pub(super) lost_descriptors: bool,
}

impl Decoder<'_> {
    pub(crate) fn take<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let (value, rest) = postcard::take_from_bytes(self.bytes).map_err(io::Error::other)?;
        self.bytes = rest;
        Ok(value)
    }
}

impl Encode for BorrowedFd<'_> {
    fn encode<'a>(&'a self, encoder: &mut Encoder<'a>) -> io::Result<()> {
        encoder.descriptors.push(*self);
        Ok(())
    }
}

impl Encode for File {
    fn encode<'a>(&'a self, encoder: &mut Encoder<'a>) -> io::Result<()> {
        encoder.descriptors.push(self.as_fd());
        Ok(())
    }
}

impl Decode for File {
    fn decode(decoder: &mut Decoder<'_>) -> io::Result<Self> {
        match decoder.descriptors.next() {
            Some(descriptor) => Ok(descriptor.into()),
            None if decoder.lost_descriptors => Err(Errno::MFILE.into()),
            None => Err(io::Error::other("a message lacks a descriptor")),
        }
    }
}

impl<T: Encode> Encode for Option<T> {
    fn encode<'a>(&'a self, encoder: &mut Encoder<'a>) -> io::Result<()> {
        encoder.put(&self.is_some())?;
        self.iter().try_for_each(|value| value.encode(encoder))
    }
}

impl<T: Decode> Decode for Option<T> {
    fn decode(decoder: &mut Decoder<'_>) -> io::Result<Self> {
        let is_some: bool = decoder.take()?;
        is_some.then(|| T::decode(decoder)).transpose()
    }
}

impl<T: Encode> Encode for Vec<T> {
    fn encode<'a>(&'a self, encoder: &mut Encoder<'a>) -> io::Result<()> {
        encoder.put(&self.len())?;
        self.iter().try_for_each(|item| item.encode(encoder))
    }
}

impl<T: Decode> Decode for Vec<T> {
    fn decode(decoder: &mut Decoder<'_>) -> io::Result<Self> {
        // The length is untrusted. Collecting results reserves no memory for it, and each item
        // uses up a byte or a descriptor.
        let length: usize = decoder.take()?;
        (0..length).map(|_| T::decode(decoder)).collect()
    }
}

/// A descriptor that arrives as `None` if the receiver has too many open. Any other descriptor then
/// fails its message with `EMFILE`.
#[derive(Debug)]
pub struct BestEffort<F>(pub Option<F>);

impl<F: Encode> Encode for BestEffort<F> {
    fn encode<'a>(&'a self, encoder: &mut Encoder<'a>) -> io::Result<()> {
        self.0.encode(encoder)
    }
}

impl<F: Decode> Decode for BestEffort<F> {
    fn decode(decoder: &mut Decoder<'_>) -> io::Result<Self> {
        match Option::decode(decoder) {
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => Ok(Self(None)),
            result => result.map(Self),
        }
    }
}

/// Lets types that hold no descriptor be fields of messages, by their serde implementations.
macro_rules! serde_fields {
    ($($type:ty),* $(,)?) => {$(
        impl Encode for $type {
            fn encode<'a>(&'a self, encoder: &mut Encoder<'a>) -> std::io::Result<()> {
                encoder.put(self)
            }
        }

        impl Decode for $type {
            fn decode(decoder: &mut Decoder<'_>) -> std::io::Result<Self> {
                decoder.take()
            }
        }
    )*};
}
pub(crate) use serde_fields;

serde_fields!(bool, u8, u32, u64, i32, String);

/// Defines a struct or an enum with named fields, and implements [`Encode`] and [`Decode`] for it.
/// A type parameter stands for a descriptor, and defaults to `File`.
macro_rules! message {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $(<$fd:ident>)? {
            $($(#[$field_attribute:meta])* $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$attribute])*
        #[derive(Debug)]
        $visibility struct $name $(<$fd = std::fs::File>)? {
            $($(#[$field_attribute])* $visibility $field: $type,)*
        }

        impl $(<$fd: Encode>)? Encode for $name $(<$fd>)? {
            fn encode<'a>(&'a self, encoder: &mut Encoder<'a>) -> std::io::Result<()> {
                $(self.$field.encode(encoder)?;)*
                Ok(())
            }
        }

        impl $(<$fd: Decode>)? Decode for $name $(<$fd>)? {
            fn decode(decoder: &mut Decoder<'_>) -> std::io::Result<Self> {
                Ok(Self { $($field: Decode::decode(decoder)?,)* })
            }
        }
    };
    (
        $(#[$attribute:meta])*
        $visibility:vis enum $name:ident $(<$fd:ident>)? {
            $(
                $(#[$variant_attribute:meta])*
                $variant:ident $({ $($(#[$field_attribute:meta])* $field:ident: $type:ty),* $(,)? })?,
            )*
        }
    ) => {
        $(#[$attribute])*
        #[derive(Debug)]
        $visibility enum $name $(<$fd = std::fs::File>)? {
            $($(#[$variant_attribute])* $variant $({ $($(#[$field_attribute])* $field: $type,)* })?,)*
        }

        const _: () = {
            #[derive(serde::Serialize, serde::Deserialize)]
            enum Tag { $($variant,)* }

            impl $(<$fd: Encode>)? Encode for $name $(<$fd>)? {
                fn encode<'a>(&'a self, encoder: &mut Encoder<'a>) -> std::io::Result<()> {
                    match self {
                        $(Self::$variant $({ $($field,)* })? => {
                            encoder.put(&Tag::$variant)?;
                            $($($field.encode(encoder)?;)*)?
                        })*
                    }
                    Ok(())
                }
            }

            impl $(<$fd: Decode>)? Decode for $name $(<$fd>)? {
                fn decode(decoder: &mut Decoder<'_>) -> std::io::Result<Self> {
                    Ok(match decoder.take()? {
                        $(Tag::$variant => Self::$variant $({ $($field: Decode::decode(decoder)?,)* })?,)*
                    })
                }
            }
        };
    };
}
pub(crate) use message;
