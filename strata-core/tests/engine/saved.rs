//! Conversations on disk. With `prefill=32` every pass is a window, so a restored one must give the very same bits.

use std::fs;
use std::path::{Path, PathBuf};

use strata_core::{Engine, ErrorKind};

use crate::support::*;

on_every_backend!(
    a_restored_conversation_gives_the_bits_of_a_fresh_one,
    a_file_holds_nothing_of_another_scope,
    a_folder_keeps_conversations_past_a_restart
);

const DENSE: &str = "qwen3-tiny";

#[cfg(unix)]
fn mode(path: &Path) -> u32 {
    std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777
}

fn files(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn damage(path: &Path, place: impl Fn(usize) -> usize) {
    let mut bytes = fs::read(path).unwrap();
    let place = place(bytes.len());
    bytes[place] ^= 1;
    fs::write(path, bytes).unwrap();
}

fn a_restored_conversation_gives_the_bits_of_a_fresh_one(machine: &Machine) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    for (name, length) in [(QWEN4, 20), (DENSE, 270)] {
        let prompt = tokens(1, length);
        let next = greedy(&[&prompt[..], &tokens(2, 3)].concat(), 3);
        let saver = machine.open(name, "prefill=32").scoped("ann");
        assert_eq!(saver.save_conversation(&greedy(&prompt, 0), &path).unwrap(), length);
        assert_eq!(files(folder.path()).len(), 1);
        #[cfg(unix)]
        assert_eq!(mode(&path), 0o600);
        let expected = ask(&saver.scoped("fresh"), &next);

        let engine = machine.open(name, "prefill=32 max_context=400");
        assert_eq!(engine.restore_conversation(&path).unwrap(), length);
        assert_eq!(ask(&engine.scoped("bob"), &greedy(&prompt[..9], 1)).cached(), 0);
        let answer = ask(&engine.scoped("ann"), &next);
        assert_eq!((answer.cached(), expected.cached()), (length, 0));
        assert_eq!(answer, expected);
        engine.restore_conversation(&path).unwrap();
        assert_eq!(ask(&engine.scoped("ann"), &greedy(&prompt, 1)).cached(), length - 1);
    }
}

fn a_file_holds_nothing_of_another_scope(machine: &Machine) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    for name in [QWEN4, DENSE] {
        let saved_after = |secret| {
            let engine = machine.open(name, "prefill=32 parallel=1");
            ask(&engine.scoped("bob"), &greedy(&tokens(secret, 60), 2));
            engine.scoped("ann").save_conversation(&greedy(&tokens(1, 2), 0), &path).unwrap();
            fs::read(&path).unwrap()
        };
        assert!(saved_after(2) == saved_after(3), "{name}");
    }
}

fn a_folder_keeps_conversations_past_a_restart(machine: &Machine) {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("kept");
    let open = || machine.open(QWEN4, &format!("prefill=32 conversation_dir={}", folder.display()));
    let turn = |seed| [tokens(seed, 32), vec![297, 60]].concat();
    let engine = open();
    let first = ask(&engine.scoped("ann"), &greedy(&turn(1), 2));
    ask(&engine.scoped("bob"), &greedy(&turn(2), 2));
    drop(engine);
    #[cfg(unix)]
    assert_eq!((mode(&folder), Vec::from_iter(files(&folder).iter().map(|file| mode(file)))), (0o700, vec![0o600; 2]));

    let engine = open();
    let stranger = ask(&engine, &greedy(&turn(1), 2));
    let again = ask(&engine.scoped("ann"), &greedy(&turn(1), 2));
    assert_eq!((stranger.cached(), again.cached()), (0, 33));
    assert_eq!(again, first);
    assert_eq!(ask(&engine.scoped("bob"), &greedy(&[turn(2), vec![100]].concat(), 1)).cached(), 33);
}

#[test]
fn the_state_of_another_kind_of_engine_is_computed_again() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    let next = greedy(&[tokens(1, 40), tokens(2, 3)].concat(), 3);
    Machine::cpu().open(QWEN4, "").scoped("ann").save_conversation(&greedy(&tokens(1, 40), 0), &path).unwrap();
    let cpus = ["kv=int8", "spec=1"].map(|settings| Machine::cpu().open(QWEN4, &format!("prefill=32 {settings}")));
    for engine in cpus.into_iter().chain(Machine::gpus().iter().map(|gpu| gpu.open(QWEN4, "prefill=32"))) {
        let expected = ask(&engine, &next);
        assert_eq!(engine.restore_conversation(&path).unwrap(), 40);
        let answer = ask(&engine.scoped("ann"), &next);
        assert_eq!((answer.cached(), engine.statistics().failures), (40, 0));
        assert_eq!(answer, expected);
    }
}

#[test]
fn a_file_that_is_damaged_or_from_another_model_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    let request = greedy(&tokens(1, 40), 3);
    let engine = Machine::cpu().open(QWEN4, "prefill=32");
    let expected = ask(&engine, &request);
    engine.save_conversation(&request, &path).unwrap();
    let refuses = |engine: &Engine, words: &str| {
        let error = engine.restore_conversation(&path).unwrap_err();
        assert!(error.kind() == ErrorKind::File && error.to_string().contains(words), "{error}");
    };
    refuses(&Machine::cpu().open(FIXTURES[1], ""), "another model");
    refuses(&Machine::cpu().open(QWEN4, "max_context=32"), "more than the context");

    let whole = fs::read(&path).unwrap();
    let places = [(0, "not a saved conversation"), (9, "version 257"), (13, "damaged"), (40, "damaged")];
    for (place, words) in places.into_iter().chain((1..=8).map(|part| (part * whole.len() / 8 - 1, "damaged"))) {
        fs::write(&path, &whole).unwrap();
        damage(&path, |_| place);
        refuses(&engine, words);
    }
    fs::write(&path, &whole[..whole.len() - 1]).unwrap();
    refuses(&engine, "cut short");
    assert_eq!(ask(&engine, &request), expected);
    assert_eq!(engine.save_conversation(&request, folder.path()).unwrap_err().kind(), ErrorKind::File);
}

#[test]
fn a_folder_stays_within_its_limit_and_skips_what_it_cannot_use() {
    let folder = tempfile::tempdir().unwrap();
    let settings = format!("prefill=32 conversation_dir={} conversation_dir_mib=1", folder.path().display());
    let cached = |more: &str, prompt: &[u32]| {
        let answer = ask(&Machine::cpu().open(DENSE, &format!("{settings} {more}")), &greedy(prompt, 1));
        assert_eq!(answer, ask(&Machine::cpu().open(DENSE, &format!("prefill=32 {more}")), &greedy(prompt, 1)));
        answer.cached()
    };
    // A later turn takes the place of its conversation's file.
    assert_eq!([50, 100].map(|length| cached("", &tokens(1, length))), [0, 50]);
    let [only] = &files(folder.path())[..] else { panic!("there is not one file") };
    damage(only, |length| length - 100);
    assert_eq!([cached("", &tokens(1, 100)), cached("", &tokens(1, 100))], [0, 99]);
    assert_eq!(cached("kv=int8", &tokens(1, 100)), 0);

    let [notes, abandoned] = ["notes.txt", "1.strata-kv.strata-new"].map(|name| folder.path().join(name));
    [&notes, &abandoned].iter().for_each(|path| fs::write(path, "text").unwrap());
    assert_eq!([2, 3, 2, 4, 2, 3].map(|seed| cached("", &tokens(seed, 100))), [0, 0, 99, 0, 99, 0]);
    assert!(files(folder.path()).iter().map(|file| file.metadata().unwrap().len()).sum::<u64>() <= 1 << 20);
    assert!(notes.exists() && !abandoned.exists());
}

#[test]
fn a_conversation_that_ram_has_no_room_for_comes_back_from_disk() {
    // With 1 MiB, two can be parked.
    for parked_mib in [0, 1] {
        let folder = tempfile::tempdir().unwrap();
        let settings = format!("prefill=32 parked_mib={parked_mib} conversation_dir={}", folder.path().display());
        let engine = Machine::cpu().open(DENSE, &settings);
        let streams = [1, 2, 3, 4, 1].map(|seed| engine.submit(&greedy(&tokens(seed, 40), 2)).unwrap());
        let answers = streams.map(|stream| Answer::read(&stream).unwrap());
        assert_eq!(answers.each_ref().map(Answer::cached), [0, 0, 0, 0, 39]);
        assert_eq!(answers[0], answers[4]);
    }
}
