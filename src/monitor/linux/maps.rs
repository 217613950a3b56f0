//! Asks the kernel about a mapping: by `PROCMAP_QUERY` (Linux 6.11), or else by reading
//! `/proc/self/maps`.
//!
//! Async-signal-safe, but for `Maps::open`.

use std::ops::ControlFlow;
use std::sync::OnceLock;
use std::{io, mem, slice};

use linux_raw_sys::general::procmap_query_flags::{
    PROCMAP_QUERY_COVERING_OR_NEXT_VMA, PROCMAP_QUERY_VMA_READABLE, PROCMAP_QUERY_VMA_SHARED,
};
use linux_raw_sys::general::{
    _IOC_DIRSHIFT, _IOC_READ, _IOC_SIZESHIFT, _IOC_TYPESHIFT, _IOC_WRITE, PROCFS_IOCTL_MAGIC,
    procmap_query,
};

use crate::monitor::kernel::{Kind, Mapping};
use crate::os::checked_fd::CheckedFd;
use crate::os::raw::{self, Fd};
use crate::{Region, os};

/// `_IOWR(PROCFS_IOCTL_MAGIC, 17, struct procmap_query)`, derived here because linux-raw-sys lacks it.
const PROCMAP_QUERY: usize = (((_IOC_READ | _IOC_WRITE) as usize) << _IOC_DIRSHIFT)
    | (size_of::<procmap_query>() << _IOC_SIZESHIFT)
    | ((PROCFS_IOCTL_MAGIC as usize) << _IOC_TYPESHIFT)
    | 17;
/// Enough for the names that matter, and for every field of a line before the name.
const TEXT_LEN: usize = 160;

/// A mapping as the kernel describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Area {
    pub(super) region: Region,
    pub(super) kind: Kind,
    /// `MAP_SHARED`.
    pub(super) shared: bool,
    pub(super) offset: usize,
}

#[derive(Default)]
pub(super) struct Maps {
    /// Closed where the ioctl does not work.
    pub(super) query: CheckedFd,
    program_data: OnceLock<Vec<Region>>,
}

impl Maps {
    pub(super) fn open(&self) -> io::Result<()> {
        self.program_data.get_or_init(|| program_data(os::page_size()));
        let file = open_maps().map_err(io::Error::from_raw_os_error)?;
        if self.query.get().is_none() && query(&file, 0).is_ok() {
            // Without it the text is read.
            let _ = self.query.adopt(file);
        }
        Ok(())
    }

    pub(super) fn mapping_at(&self, addr: usize) -> Option<Mapping> {
        let Area { region, kind, .. } =
            self.area_from(addr).filter(|area| area.region.addr() <= addr)?;
        let is_program_data = kind == Kind::Shared
            && self.program_data.get().into_iter().flatten().any(|data| data.covers(region));
        Some(Mapping { region, kind: if is_program_data { Kind::ProgramData } else { kind } })
    }

    /// The first mapping that ends after `addr`.
    pub(super) fn area_from(&self, addr: usize) -> Option<Area> {
        match self.query.get().map(|file| query(&file, addr)) {
            Some(Ok(area)) => Some(area),
            Some(Err(libc::ENOENT)) => None,
            _ => scan(addr),
        }
    }
}

fn open_maps() -> Result<Fd, i32> {
    Fd::open(c"/proc/self/maps", libc::O_RDONLY)
}

fn query(file: &Fd, addr: usize) -> Result<Area, i32> {
    let mut name = [0u8; TEXT_LEN];
    let mut ask = |name_size: usize| {
        let mut query = procmap_query {
            size: size_of::<procmap_query>() as u64,
            query_flags: PROCMAP_QUERY_COVERING_OR_NEXT_VMA as u64,
            query_addr: addr as u64,
            vma_name_size: name_size as u32,
            vma_name_addr: if name_size == 0 { 0 } else { raw::address_of(&mut name) as u64 },
            // SAFETY: every field is an integer.
            ..unsafe { mem::zeroed() }
        };
        // SAFETY: this is the ioctl's structure, and `name` has the size that it gives.
        unsafe { file.ioctl(PROCMAP_QUERY, &mut query) }.map(|_| query)
    };
    // A name that is too long to fit is none of those that matter.
    let found = ask(TEXT_LEN)
        .or_else(|error| if error == libc::ENAMETOOLONG { ask(0) } else { Err(error) })?;
    let name = &name[..(found.vma_name_size as usize).saturating_sub(1).min(TEXT_LEN)];
    let readable = found.vma_flags & PROCMAP_QUERY_VMA_READABLE as u64 != 0;
    let shared = found.vma_flags & PROCMAP_QUERY_VMA_SHARED as u64 != 0;
    Ok(Area {
        region: Region::between(found.vma_start as usize, found.vma_end as usize),
        kind: classify(readable, shared, found.inode, name),
        shared,
        offset: found.vma_offset as usize,
    })
}

fn classify(readable: bool, shared: bool, inode: u64, name: &[u8]) -> Kind {
    // Anonymous huge pages have an inode, of a file that nobody can open.
    let anonymous = (inode == 0 && !name.starts_with(b"/")) || name == b"/anon_hugepage (deleted)";
    match () {
        () if name.starts_with(b"/SYSV") => Kind::SystemV,
        () if shared && (name == b"/dev/zero (deleted)" || name == b"/anon_hugepage (deleted)") => {
            Kind::SharedAnonymous
        }
        () if shared || !anonymous => Kind::Shared,
        () if !readable => Kind::Reserved,
        () if name == b"[heap]" => Kind::Heap,
        () if name == b"[stack]" => Kind::Stack,
        () => Kind::Private,
    }
}

fn scan(addr: usize) -> Option<Area> {
    for_each_line(|line| match parse_line(line) {
        Some(area) if area.region.end() > addr => ControlFlow::Break(area),
        _ => ControlFlow::Continue(()),
    })
}

/// Visits the start of each line. The file is opened afresh, so threads share no position in it.
fn for_each_line<T>(mut visit: impl FnMut(&[u8]) -> ControlFlow<T>) -> Option<T> {
    let file = open_maps().ok()?;
    let (mut chunk, mut line, mut len) = ([0u8; 2048], [0u8; TEXT_LEN], 0);
    loop {
        // SAFETY: the buffer is of bytes.
        let read = match unsafe { file.read(&mut chunk) } {
            Err(libc::EINTR) => continue,
            result => result.ok().filter(|read| *read > 0)?,
        };
        for &byte in &chunk[..read] {
            if byte == b'\n' {
                if let ControlFlow::Break(found) = visit(&line[..len]) {
                    return Some(found);
                }
                len = 0;
            } else if len < TEXT_LEN {
                line[len] = byte;
                len += 1;
            }
        }
    }
}

/// `start-end permissions offset device inode name`
fn parse_line(line: &[u8]) -> Option<Area> {
    let number =
        |field: &[u8], radix| u64::from_str_radix(std::str::from_utf8(field).ok()?, radix).ok();
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    let mut range = fields.next()?.split(|byte| *byte == b'-');
    let (start, end) = (number(range.next()?, 16)?, number(range.next()?, 16)?);
    let permissions = fields.next()?;
    let offset = number(fields.next()?, 16)?;
    let inode = number(fields.nth(1)?, 10)?;
    let name = fields.next().unwrap_or_default().trim_ascii_start();
    let shared = permissions.ends_with(b"s");
    Some(Area {
        region: Region::between(start as usize, end as usize),
        kind: classify(permissions.starts_with(b"r"), shared, inode, name),
        shared,
        offset: offset as usize,
    })
}

pub(super) fn for_each_area(mut visit: impl FnMut(Area)) {
    for_each_line(|line| {
        parse_line(line).map(&mut visit);
        ControlFlow::<()>::Continue(())
    });
}

/// The executable's writable segments, in whole pages.
fn program_data(page_size: usize) -> Vec<Region> {
    // SAFETY: getauxval only reads.
    let (first, count) =
        unsafe { (libc::getauxval(libc::AT_PHDR), libc::getauxval(libc::AT_PHNUM)) };
    if first == 0 {
        return Vec::new();
    }
    // SAFETY: the loader keeps the program headers mapped.
    let headers =
        unsafe { slice::from_raw_parts(first as *const libc::Elf64_Phdr, count as usize) };
    let own = headers.iter().find(|header| header.p_type == libc::PT_PHDR);
    let load_bias = own.map_or(0, |own| first.wrapping_sub(own.p_vaddr));
    headers
        .iter()
        .filter(|header| header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_W != 0)
        .map(|header| {
            Region::new(load_bias.wrapping_add(header.p_vaddr) as usize, header.p_memsz as usize)
        })
        .filter_map(|segment| segment.whole_pages(page_size))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_classified() {
        for (rest, kind) in [
            ("rw-p 00000000 00:00 0 ", Kind::Private),
            ("rw-p 00000000 00:00 0                          [heap]", Kind::Heap),
            (
                "rw-p 00000000 00:0f 4711                       /anon_hugepage (deleted)",
                Kind::Private,
            ),
            (
                "rw-s 00000000 00:0f 4711                       /anon_hugepage (deleted)",
                Kind::SharedAnonymous,
            ),
            ("rw-p 00001000 fe:00 12                         /a file", Kind::Shared),
            (
                "rw-s 00000000 00:01 0                          /SYSV00000000 (deleted)",
                Kind::SystemV,
            ),
            ("---p 00000000 00:00 0", Kind::Reserved),
        ] {
            let area = parse_line(format!("7f00-9f00 {rest}").as_bytes()).unwrap();
            assert_eq!((area.region, area.kind), (Region::new(0x7f00, 0x2000), kind), "{rest}");
        }
    }

    #[test]
    fn both_ways_of_asking_find_the_data_segment() {
        static DATA: std::sync::atomic::AtomicU8 = std::sync::atomic::AtomicU8::new(1);
        let addr = DATA.as_ptr().addr();
        let maps = Maps::default();
        maps.open().unwrap();
        assert_eq!(maps.area_from(addr), scan(addr));
        assert_eq!(maps.mapping_at(addr).unwrap().kind, Kind::ProgramData);
        assert_eq!(maps.mapping_at(0), None);
    }
}
