//! The records of a trace, and their bytes. The numbers here are those of the format, and never change.

use crate::{Access, MissReason, Mode, Options, Region};

pub(super) const MAGIC_AND_VERSION: &str = "pincache-trace 1";
/// A kind and five numbers.
pub(super) const LONGEST_RECORD: usize = 1 + 5 * 10;

#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Kind {
    Open = 1,
    Setting = 2,
    Close = 3,
    Request = 4,
    Find = 5,
    Share = 6,
    Release = 7,
    Revoke = 8,
    Invalidate = 9,
    Allocation = 10,
    Registered = 11,
    Deregistered = 12,
    Flush = 13,
    EvictOne = 14,
    Clock = 15,
    Gap = 16,
    Exit = 17,
}

const KINDS: usize = Kind::Exit as usize + 1;

/// Every kind has the same fields, so that a reader can pass over those that it does not know.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub(super) kind: u8,
    /// Only its low 24 bits are kept.
    pub(super) cache: u32,
    pub(super) terms: u32,
    pub(super) region: Region,
    pub(super) extra: u64,
}

impl Record {
    pub(super) fn bare(kind: Kind, extra: u64) -> Self {
        Self { kind: kind as u8, cache: 0, terms: 0, region: Region::new(0, 0), extra }
    }

    /// The first word is not zero.
    pub(super) fn to_words(self) -> [u64; 4] {
        let head = u64::from(self.terms) << 32 | u64::from(self.cache << 8) | u64::from(self.kind);
        [head, self.region.addr() as u64, self.region.len() as u64, self.extra]
    }

    pub(super) fn from_words([head, addr, len, extra]: [u64; 4]) -> Self {
        let region = Region::new(addr as usize, len as usize);
        Self {
            kind: head as u8,
            cache: head as u32 >> 8,
            terms: (head >> 32) as u32,
            region,
            extra,
        }
    }
}

pub(crate) fn request_terms(options: &Options, miss: Option<MissReason>) -> u32 {
    let outcome = miss.map_or(0, |reason| reason as u32);
    let rights = options.access.bits() & 0xF;
    let flags = [
        options.access.contains(Access::RELAXED_ORDERING),
        options.is_exact,
        options.mode == Mode::Bypass,
        options.mode == Mode::Persistent,
    ];
    (8..)
        .zip(flags)
        .fold(rights | outcome << 4, |terms, (bit, is_set)| terms | u32::from(is_set) << bit)
}

/// Addresses are written as their distance from those of the last record of the same kind.
#[derive(Default)]
pub(super) struct Encoder {
    last: [[u64; 2]; KINDS],
}

impl Encoder {
    pub(super) fn encode(&mut self, record: Record, out: &mut Vec<u8>) {
        let Record { kind, cache, terms, region, extra } = record;
        let now = [region.addr() as u64, extra];
        let last = std::mem::replace(&mut self.last[usize::from(kind)], now);
        let [addr, extra] = [0, 1].map(|field| zigzag(now[field].wrapping_sub(last[field]) as i64));
        out.push(kind);
        for mut number in [cache.into(), terms.into(), addr, region.len() as u64, extra] {
            while number >= 0x80 {
                out.push(number as u8 | 0x80);
                number >>= 7;
            }
            out.push(number as u8);
        }
    }
}

fn zigzag(number: i64) -> u64 {
    (number << 1 ^ number >> 63) as u64
}
