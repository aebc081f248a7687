//! What every benchmark message holds: little-endian words that count up from its serial number.
#![allow(unsafe_code)]

/// Writes and checks messages. All implementations agree.
pub trait Pattern: Copy {
    /// Writes every byte of message `serial`.
    fn fill(self, bytes: &mut [u8], serial: u64);
    /// Checks every byte of message `serial`.
    fn check(self, bytes: &[u8], serial: u64) -> bool;
}

/// A loop that fills or checks messages.
pub trait Patterned {
    /// Its result.
    type Output;
    /// Must be `#[inline(always)]`, so that it is compiled for the pattern's instructions.
    fn run(self, pattern: impl Pattern) -> Self::Output;
}

/// Runs `work` with AVX2 where the processor has it.
pub fn with_best_pattern<W: Patterned>(work: W) -> W::Output {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: just detected.
        return unsafe { avx2::run(work) };
    }
    work.run(Portable)
}

#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Pattern for Portable {
    #[inline(always)]
    fn fill(self, bytes: &mut [u8], serial: u64) {
        let (words, tail) = bytes.as_chunks_mut();
        let mut value = serial;
        for word in words {
            *word = value.to_le_bytes();
            value = value.wrapping_add(1);
        }
        tail.iter_mut().zip(value.to_le_bytes()).for_each(|(byte, value)| *byte = value);
    }

    #[inline(always)]
    fn check(self, bytes: &[u8], serial: u64) -> bool {
        let (words, tail) = bytes.as_chunks();
        let (mut value, mut wrong) = (serial, 0);
        for word in words {
            wrong |= u64::from_le_bytes(*word) ^ value;
            value = value.wrapping_add(1);
        }
        wrong == 0 && tail.iter().zip(value.to_le_bytes()).all(|(&byte, value)| byte == value)
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{Pattern, Patterned, Portable};

    /// Exists only where AVX2 does.
    #[derive(Clone, Copy)]
    struct Avx2;

    #[target_feature(enable = "avx2")]
    pub(super) fn run<W: Patterned>(work: W) -> W::Output {
        work.run(Avx2)
    }

    impl Avx2 {
        /// The first two vectors of a message.
        #[inline(always)]
        fn first(self, serial: u64) -> [__m256i; 2] {
            // SAFETY: AVX2 is present.
            unsafe {
                let low = _mm256_add_epi64(
                    _mm256_set1_epi64x(serial as i64),
                    _mm256_set_epi64x(3, 2, 1, 0),
                );
                [low, _mm256_add_epi64(low, _mm256_set1_epi64x(4))]
            }
        }

        #[inline(always)]
        fn next(self, [low, high]: [__m256i; 2]) -> [__m256i; 2] {
            // SAFETY: AVX2 is present.
            unsafe {
                [
                    _mm256_add_epi64(low, _mm256_set1_epi64x(8)),
                    _mm256_add_epi64(high, _mm256_set1_epi64x(8)),
                ]
            }
        }
    }

    impl Pattern for Avx2 {
        #[inline(always)]
        fn fill(self, bytes: &mut [u8], serial: u64) {
            let (lines, tail) = bytes.as_chunks_mut::<64>();
            if !tail.is_empty() {
                Portable.fill(tail, serial.wrapping_add(8 * lines.len() as u64));
            }
            let mut value = self.first(serial);
            for line in lines {
                // SAFETY: a line has room for two vectors.
                unsafe { line.as_mut_ptr().cast::<[__m256i; 2]>().write_unaligned(value) };
                value = self.next(value);
            }
        }

        #[inline(always)]
        fn check(self, bytes: &[u8], serial: u64) -> bool {
            let (lines, tail) = bytes.as_chunks::<64>();
            let mut value = self.first(serial);
            // SAFETY: AVX2 is present, and a line holds two vectors.
            let lines_match = unsafe {
                let mut wrong = _mm256_setzero_si256();
                for line in lines {
                    let [low, high] = line.as_ptr().cast::<[__m256i; 2]>().read_unaligned();
                    let differs = _mm256_or_si256(
                        _mm256_xor_si256(low, value[0]),
                        _mm256_xor_si256(high, value[1]),
                    );
                    wrong = _mm256_or_si256(wrong, differs);
                    value = self.next(value);
                }
                _mm256_testz_si256(wrong, wrong) == 1
            };
            lines_match
                && (tail.is_empty()
                    || Portable.check(tail, serial.wrapping_add(8 * lines.len() as u64)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct EveryByteCounts;

    impl Patterned for EveryByteCounts {
        type Output = ();

        fn run(self, pattern: impl Pattern) {
            for len in 0..200 {
                let mut bytes = vec![0xaa; len];
                pattern.fill(&mut bytes, u64::MAX - 5);
                assert!(
                    pattern.check(&bytes, u64::MAX - 5) && Portable.check(&bytes, u64::MAX - 5)
                );
                for index in 0..len {
                    bytes[index] ^= 1;
                    assert!(!pattern.check(&bytes, u64::MAX - 5));
                    bytes[index] ^= 1;
                }
            }
        }
    }

    #[test]
    fn every_byte_is_written_and_checked() {
        EveryByteCounts.run(Portable);
        with_best_pattern(EveryByteCounts);
    }
}
