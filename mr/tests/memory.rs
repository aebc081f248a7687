//! Mirrors and arenas, checked against what the kernel says of them.
#![allow(unsafe_code)]

use std::os::fd::AsFd;

use ringwire_mr::{Arena, Backing, Memory, MemoryError, Mirror, Pages, SharedPage};
use rustix::fs;

const MIB: usize = 1 << 20;

/// Sums a field of `/proc/self/smaps` over the mappings inside `memory`, in bytes.
fn smaps(memory: &impl Memory, field: &str) -> usize {
    let start = memory.span().addr().get();
    let (mut inside, mut total) = (false, 0);
    for line in std::fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        if let Some(Ok(address)) = line.split_once('-').map(|(a, _)| usize::from_str_radix(a, 16)) {
            inside = (start..start + memory.span().len()).contains(&address);
        } else if let Some(value) = line.strip_prefix(field).filter(|_| inside) {
            total += value.trim_matches([':', ' ', 'k', 'B']).parse::<usize>().unwrap() << 10;
        }
    }
    total
}

fn assert_backed_as_reported(memory: &impl Memory, reported: Backing) {
    let len = memory.span().len();
    let reserved = smaps(memory, "Shared_Hugetlb") + smaps(memory, "Private_Hugetlb");
    let transparent = smaps(memory, "ShmemPmdMapped") + smaps(memory, "AnonHugePages");
    let actual = match (reserved >= len, transparent >= len) {
        (true, _) => Backing::Reserved,
        (_, true) => Backing::Transparent,
        _ => Backing::Plain,
    };
    assert_eq!(reported, actual);
    assert!(reserved + smaps(memory, "Rss") >= len, "not prefaulted");
    // The guest of the verbs suite has a reserve, and says so.
    if std::env::var_os("SOFTROCE_ADDR").is_some() && reported != Backing::Plain {
        assert_eq!(reported, Backing::Reserved);
    }
}

#[test]
fn the_reported_backing_is_the_real_one() {
    for pages in [Pages::Best, Pages::Plain] {
        for size in [64 << 10, 2 * MIB, 8 * MIB] {
            let (mirror, _) = Mirror::new(size, pages).unwrap();
            assert_backed_as_reported(&mirror, mirror.backing());
            let arena = Arena::new(size, pages).unwrap();
            assert_backed_as_reported(&arena, arena.backing());
            if pages == Pages::Plain || size < 2 * MIB {
                assert_eq!((mirror.backing(), arena.backing()), (Backing::Plain, Backing::Plain));
            }
        }
    }
}

#[test]
fn requiring_hugepages_gets_them_or_fails() {
    let (mirror, _) = Mirror::new(4 * MIB, Pages::RequireHuge).unwrap();
    assert_ne!(mirror.backing(), Backing::Plain);
    assert_ne!(Arena::new(4 * MIB, Pages::RequireHuge).unwrap().backing(), Backing::Plain);
    let error = Mirror::new(4096, Pages::RequireHuge).unwrap_err();
    assert!(error.to_string().contains("vm.nr_hugepages"), "{error}");
}

#[test]
fn both_views_and_an_attached_mirror_show_the_same_bytes() {
    for size in [5000, 2 * MIB] {
        let (mirror, file) = Mirror::new(size, Pages::Best).unwrap();
        let capacity = mirror.capacity();
        assert_eq!(capacity, size.next_power_of_two());
        let attached = Mirror::attach(file.as_fd(), capacity, Pages::Best).unwrap();
        assert_backed_as_reported(&attached, attached.backing());
        // SAFETY: every offset is inside the two views, and no other thread has the memory.
        unsafe {
            mirror.span().cast::<u8>().add(capacity - 2).cast().write_volatile(*b"seam");
            assert_eq!(attached.span().cast::<[u8; 2]>().read_volatile(), *b"am");
        }
    }
}

#[test]
fn sizes_out_of_range_are_refused() {
    for size in [0, (1 << 30) + 1, usize::MAX] {
        assert!(matches!(Mirror::new(size, Pages::Best), Err(MemoryError::Size { .. })));
    }
    assert!(matches!(Arena::new(usize::MAX, Pages::Best), Err(MemoryError::Size { .. })));
}

#[test]
fn only_sealed_memory_of_the_promised_size_is_attached() {
    let (_mirror, file) = Mirror::new(8192, Pages::Best).unwrap();
    assert!(fs::ftruncate(&file, 0).is_err() && fs::ftruncate(&file, 1 << 20).is_err());
    assert!(rustix::io::fcntl_getfd(&file).unwrap().contains(rustix::io::FdFlags::CLOEXEC));
    let unsealed = fs::memfd_create("unsealed", fs::MemfdFlags::empty()).unwrap();
    fs::ftruncate(&unsealed, 4096).unwrap();
    for file in [file, unsealed] {
        let mirror = Mirror::attach(file.as_fd(), 4096, Pages::Best);
        assert!(matches!(mirror, Err(MemoryError::Foreign { .. })));
        assert!(matches!(SharedPage::attach(file.as_fd()), Err(MemoryError::Foreign { .. })));
    }
}

/// With no hugepages reserved, each ring first fails to get them.
#[test]
fn making_rings_leaves_other_threads_memory_alone() {
    let maker = std::thread::spawn(|| {
        (0..300).for_each(|_| drop(Mirror::new(2 * MIB, Pages::Best).unwrap()))
    });
    let mut others = std::collections::VecDeque::new();
    while !maker.is_finished() {
        others.push_front(memmap2::MmapMut::map_anon(MIB).unwrap());
        others.truncate(200);
        others.iter_mut().step_by(50).for_each(|other| other[0] += 1);
    }
    maker.join().unwrap();
}
