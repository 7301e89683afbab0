//! The runs of lengths that start a page of text in a delta encoding.
//!
//! The crate makes room for as many lengths as a run says that it has, and copies every prefix, before either could be
//! counted. Its own reader of a run is private.

/// Takes a run of at most `most` lengths off the front of `bytes`, and gives their sum.
pub(super) fn take_lengths(bytes: &mut &[u8], most: u32) -> Option<u64> {
    let per_block = varint(bytes)?;
    let miniblocks = varint(bytes)?;
    let per_miniblock = per_block.checked_div(miniblocks).filter(|it| *it > 0)?;
    let count = varint(bytes).filter(|count| *count <= u64::from(most))?;
    let mut length = zigzag(varint(bytes)?);
    let mut sum = u64::from(length) * count.min(1);
    let mut left = count.saturating_sub(1);
    while left > 0 {
        let least_step = zigzag(varint(bytes)?);
        for width in bytes.split_off(..miniblocks as usize)? {
            let width = u64::from(*width);
            let used = left.min(per_miniblock);
            if used == 0 {
                break;
            }
            // The last one of a page may come without its padding.
            let size = (per_miniblock.checked_mul(width)? / 8).min(bytes.len() as u64);
            let steps = bytes.split_off(..size as usize)?;
            for index in 0..used {
                let step = bits(steps, index * width, width)?;
                length = length.wrapping_add(least_step).wrapping_add(step);
                sum += u64::from(length);
            }
            left -= used;
        }
    }
    Some(sum)
}

pub(super) fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    let groups = bytes.split_off(..=last)?.iter().rev();
    Some(groups.fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

/// A negative number wraps around.
fn zigzag(number: u64) -> u32 {
    ((number >> 1) ^ (number & 1).wrapping_neg()) as u32
}

fn bits(bytes: &[u8], start: u64, width: u64) -> Option<u32> {
    (start..start + width).rev().try_fold(0, |number, bit| {
        let byte = bytes.get(bit as usize / 8)?;
        Some(number << 1 | u32::from(byte >> (bit % 8) & 1))
    })
}
