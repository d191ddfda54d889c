//! The random bytes that Node caches for `randomInt` and `randomUUID`.
//!
//! They are in two buffers of its module `internal/crypto/random`, which each worker loads anew.
//! V8 keeps a module's variables side by side in its heap, in the order of their declarations.

use std::ops::Range;

use super::memory::{ProcessMemory, Window};

const INTEGER_CACHE_BYTES: u64 = 6 * 1024;
const BYTES_PER_INTEGER: u64 = 6;
const UUIDS_PER_BATCH: u64 = 128;
const UUID_CACHE_BYTES: u64 = 16 * UUIDS_PER_BATCH;

/// Whether `words` end like the variables from `kBatchSize` to `uuidBatch`.
pub fn resembles_random_module(words: &Window) -> bool {
    let [.., batch_size, uuid_cache, unbuffered_uuid, uuid_index] = *words;
    small_integer(batch_size) == Some(UUIDS_PER_BATCH)
        && small_integer(uuid_index).is_some_and(|index| index < UUIDS_PER_BATCH)
        && object(uuid_cache).is_some()
        && object(unbuffered_uuid).is_some()
}

/// Where the caches are, if `variables` really are that module's.
pub fn caches(memory: &ProcessMemory, variables: &Window) -> Vec<Range<u64>> {
    let [earlier @ .., _, uuid_cache, _, _] = variables;
    let is_offset =
        |offset: u64| offset <= INTEGER_CACHE_BYTES && offset.is_multiple_of(BYTES_PER_INTEGER);
    // `randomCache` and its offset. How many variables follow them depends on the version.
    let integers = earlier
        .array_windows()
        .filter(|[_, offset]| small_integer(*offset).is_some_and(is_offset))
        .find_map(|[cache, _]| array_bytes(memory, *cache, INTEGER_CACHE_BYTES));
    let Some(integers) = integers else {
        return Vec::new();
    };
    // The UUID cache is made at its first use, so it may be missing.
    let uuids = array_bytes(memory, *uuid_cache, UUID_CACHE_BYTES);
    Vec::from_iter([integers].into_iter().chain(uuids))
}

/// Where the bytes of `value` are, if it is a typed array of this length that still has them.
///
/// Versions of V8 order the fields differently, so they are found by their values.
fn array_bytes(memory: &ProcessMemory, value: u64, length: u64) -> Option<Range<u64>> {
    let [_map, _properties, _elements, buffer, array_fields @ ..] =
        memory.words::<12>(object(value)?)?;
    let [_map, _properties, _elements, buffer_fields @ ..] = memory.words::<10>(object(buffer)?)?;
    let (start, extension) = buffer_fields
        .array_windows()
        .map(|&[start, extension]| (start, extension))
        .find(|&(start, _)| {
            start > length && array_fields.windows(2).any(|pair| pair == [length, start])
        })?;
    // The heap of a worker that has ended may linger, while its buffers were freed and reused.
    // Freeing a `BackingStore` overwrites these first words of it.
    let is_live_store = |store| memory.words(store) == Some([start, length]);
    let extension_fields = memory.words::<3>(extension)?;
    if !extension_fields.into_iter().any(is_live_store) {
        return None;
    }
    Some(start..start + length)
}

/// V8 keeps a small integer in the upper half of a word.
fn small_integer(value: u64) -> Option<u64> {
    (value as u32 == 0).then_some(value >> 32)
}

/// V8 refers to an object by its address plus one.
fn object(value: u64) -> Option<u64> {
    (value % 8 == 1).then(|| value - 1)
}
