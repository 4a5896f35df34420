//! What both systems must do alike.

use std::fs::{self, File, TryLockError};
use std::io::{Read, Write};
use std::thread;

use super::*;

fn pattern() -> Vec<u8> {
    Vec::from_iter((0..200_000).map(|at| (at % 251) as u8))
}

#[test]
fn threads_read_one_open_file_at_their_own_places() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model");
    let bytes = pattern();
    At(&File::create(&path).unwrap(), 0).write_all(&bytes).unwrap();
    let file = open_model(&path).unwrap();
    thread::scope(|scope| {
        for first in [0, 1, 4097, 150_000] {
            let (file, bytes) = (&file, &bytes);
            scope.spawn(move || {
                will_read(file, first as u64..bytes.len() as u64);
                let mut found = Vec::new();
                At(file, first as u64).read_to_end(&mut found).unwrap();
                assert!(found == bytes[first..]);
            });
        }
    });
    assert!(At(&file, 199_999).read_exact(&mut [0; 2]).is_err());
    assert_eq!(At(&file, 1 << 33).read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_mapping_shows_the_file_but_not_what_it_has_lost() {
    let bytes = pattern();
    let mut file = memory_file().unwrap();
    file.write_all(&bytes).unwrap();
    let mapping = Mapping::new(&file, 5000..19_000).unwrap();
    assert_eq!(mapping.get(9000..19_000), Some(&bytes[9000..19_000]));
    assert_eq!((mapping.get(4999..6000), mapping.get(9000..19_001)), (None, None));
    // Windows does not let a mapped file shrink.
    let has_shrunk = file.set_len(10_000).is_ok();
    assert_eq!(mapping.get(9000..19_000).is_none(), has_shrunk);
}

#[test]
fn a_lock_keeps_out_only_other_locks() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let [first, second] = [(); 2].map(|()| open_private(&path).unwrap());
    lock(&first).unwrap();
    assert!(matches!(try_lock(&second), Err(TryLockError::WouldBlock)));
    fs::write(&path, "text").unwrap();
    assert!(fs::read(&path).unwrap() == b"text" && is_own(&path));
    drop(first);
    try_lock(&second).unwrap();
}

#[test]
fn a_file_in_use_is_replaced_and_its_reader_keeps_the_old_one() {
    let folder = tempfile::tempdir().unwrap();
    let [path, new] = ["model", "new"].map(|name| folder.path().join(name));
    let put = |text| fs::write(&new, text).and_then(|()| replace(&new, &path)).unwrap();
    put("first");
    let reader = open_model(&path).unwrap();
    let mapping = Mapping::new(&reader, 0..5).unwrap();
    put("second");
    assert_eq!((mapping.get(0..5).unwrap(), &fs::read(&path).unwrap()[..]), (&b"first"[..], &b"second"[..]));
    drop((mapping, reader));
    put("third");
    assert!(replace(&new, &path).is_err());
    assert_eq!((fs::read_dir(&folder).unwrap().count(), fs::read(&path).unwrap()), (1, b"third".into()));
}

#[test]
fn a_pinned_thread_runs_on_its_core() {
    let cores = physical_cores();
    assert!(!cores.is_empty() && allowed_threads() > 0);
    for core in cores {
        let run = move || {
            forbid_throttling();
            core.pin_this_thread();
            core.is_current()
        };
        assert!(thread::spawn(run).join().unwrap());
    }
}

#[test]
fn pages_are_zeroed_and_an_impossible_size_is_an_error() {
    for len in [1, (9 << 20) + 1] {
        let mut pages = Pages::<u32>::new(len).unwrap();
        assert!(pages.as_ptr().addr().is_multiple_of(4096) && pages.iter().all(|&value| value == 0));
        pages[len - 1] = 7;
        assert_eq!(pages.last(), Some(&7));
    }
    assert!(Pages::<u32>::new(0).unwrap().is_empty());
    for len in [1 << 56, usize::MAX] {
        assert_eq!(Pages::<u32>::new(len).err().unwrap().kind(), crate::ErrorKind::OutOfMemory);
    }
}

#[test]
fn the_prefix_is_two_levels_above_the_running_code() {
    assert_eq!(installed_prefix().as_deref(), std::env::current_exe().unwrap().ancestors().nth(2));
}
