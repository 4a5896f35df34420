//! Model files as people really have them.

use std::fs;
use std::io::Write;
#[cfg(unix)]
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use tempfile::{TempDir, tempdir};

use super::{Gguf, Writer, mistakes};
use crate::quant::Format;
use crate::{Config, Engine, ErrorKind, Request};
use strata_sim::{damage, fuzz};

const TENSORS: [(&str, &[usize], Format); 3] =
    [("norm", &[3, 1], Format::F32), ("experts", &[64, 2, 3], Format::Q8_0), ("head", &[16, 2], Format::F16)];

fn model() -> (Writer, Vec<u8>) {
    let mut writer = Writer::default();
    writer.key("name", "tiny").key("layers", 48_u8).key("below", -1_i64).key("base", 1e7_f64).key("flag", true);
    writer.key("sizes", vec![1_i16, 2]).key("hashes", vec![u64::MAX]).key("words", vec!["é", ""]);
    let mut bytes = 0;
    for (name, shape, format) in TENSORS {
        writer.tensor(name, shape, format);
        bytes += format.bytes(shape.iter().product());
    }
    (writer, (0..bytes).map(|index| index as u8).collect())
}

fn single_file() -> (TempDir, PathBuf) {
    let folder = tempdir().unwrap();
    let (writer, data) = model();
    let path = folder.path().join("model.gguf");
    let mut output = writer.create(&path).unwrap();
    data.chunks(7).for_each(|piece| output.write(piece).unwrap());
    output.finish().unwrap();
    (folder, path)
}

/// The first shard has no tensors.
fn shards() -> (TempDir, Vec<PathBuf>) {
    let folder = tempdir().unwrap();
    let (writer, data) = model();
    let paths = writer.write_split(&folder.path().join("model"), &[0, 2, 1], &data).unwrap();
    (folder, paths)
}

fn assert_whole(path: &Path) {
    let gguf = Gguf::open(path).unwrap();
    assert_eq!(gguf.require::<String>("name").unwrap(), "tiny");
    let read = |(name, ..): (&str, _, _)| {
        let rows = gguf.tensor(name).unwrap().unwrap().rows;
        let mut bytes = vec![0; rows.bytes()];
        rows.read(0, &mut bytes).unwrap();
        bytes
    };
    assert_eq!(TENSORS.map(read).concat(), model().1);
}

#[track_caller]
fn assert_refused(path: &Path, culprit: &Path, cause: &str) {
    let error = Gguf::open(path).unwrap_err();
    let message = error.to_string();
    assert!(message.starts_with(culprit.to_str().unwrap()) && message.contains(cause), "{message}");
    assert_eq!(error.kind(), ErrorKind::File);
}

/// Overwrites the bytes that lie `distance` past the first `landmark`.
fn patch(path: &Path, landmark: &str, distance: usize, new: &[u8]) {
    let mut bytes = fs::read(path).unwrap();
    let start = bytes.windows(landmark.len()).position(|window| window == landmark.as_bytes()).unwrap();
    bytes[start + landmark.len() + distance..][..new.len()].copy_from_slice(new);
    fs::write(path, bytes).unwrap();
}

#[test]
fn what_was_written_is_read() {
    let (_folder, path) = single_file();
    assert_whole(&path);
    let gguf = Gguf::open(&path).unwrap();
    assert_eq!(gguf.require::<usize>("layers").unwrap(), 48);
    assert_eq!(gguf.require::<f32>("base").unwrap(), 1e7);
    assert!(gguf.require::<bool>("flag").unwrap());
    assert_eq!(gguf.require::<Vec<u32>>("sizes").unwrap(), [1, 2]);
    assert_eq!(gguf.require::<Vec<u64>>("hashes").unwrap(), [u64::MAX]);
    assert_eq!(gguf.require::<Vec<String>>("words").unwrap(), ["é", ""]);
    assert_eq!(gguf.tensor("norm").unwrap().unwrap().shape, [3]);
    assert_eq!(gguf.tensor("experts").unwrap().unwrap().rows.count, 6);
    assert!(gguf.get::<u32>("absent").unwrap().is_none() && gguf.tensor("absent").unwrap().is_none());
    for key in ["absent", "below", "name"] {
        assert!(gguf.require::<u32>(key).unwrap_err().to_string().contains(&format!("model.gguf: the key {key}")));
    }
}

#[test]
fn the_writer_takes_exactly_the_declared_data() {
    let folder = tempdir().unwrap();
    let (writer, data) = model();
    let create = || writer.create(&folder.path().join("model.gguf")).unwrap();
    assert!(create().finish().is_err());
    assert!(create().write(&[data, vec![0]].concat()).is_err());
}

#[test]
fn a_file_cut_at_any_point_says_how_much_is_missing() {
    let (_folder, path) = single_file();
    let whole = fs::read(&path).unwrap();
    let data_start = Gguf::open(&path).unwrap().tensor("norm").unwrap().unwrap().rows.offset as usize;
    for length in 0..whole.len() {
        fs::write(&path, &whole[..length]).unwrap();
        let cause = match length < data_start - 32 {
            true => format!("all after its {length} bytes is missing"),
            false if length < data_start => "missing".into(),
            false => format!("short: {} bytes are missing", whole.len() - length),
        };
        assert_refused(&path, &path, &cause);
    }
}

#[test]
fn the_pieces_of_a_cut_file_must_be_joined() {
    let (folder, path) = single_file();
    let whole = fs::read(path).unwrap();
    for (index, piece) in whole.chunks(whole.len() - 9).enumerate() {
        let path = folder.path().join(format!("model.gguf.part{}of2", index + 1));
        fs::write(&path, piece).unwrap();
        assert_refused(&path, &path, "join them");
    }
}

#[test]
fn other_things_under_a_model_s_name_are_identified() {
    let (folder, path) = single_file();
    let cases: [(&[u8], &str); 10] = [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\xEF\xBB\xBF\n<!DOCTYPE html><html>", "HTML page"),
        (b"<\x01\0\0\0\0\0\0{\"__metadata__\":", "safetensors"),
        (b"PK\x03\x04", "archive"),
        (b"Entry not found\n", "the text \"Entry not found\""),
        (&[0; 4096], "has not finished"),
        (b"tjgg\x03\0\0\0", "before GGUF"),
        (b"\x89PNG\r\n", "not a GGUF file"),
        (b"GGUF\x01\0\0\0", "version 1"),
        (b"GGUF\0\0\0\x03", "big-endian"),
    ];
    for (bytes, cause) in cases {
        fs::write(&path, bytes).unwrap();
        assert_refused(&path, &path, cause);
    }
    assert_refused(folder.path(), folder.path(), "folder");
    fs::remove_file(&path).unwrap();
    assert_refused(&path, &path, "(os error 2); check the path");
}

#[test]
#[cfg(unix)]
fn a_link_to_nothing_is_identified() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    symlink("moved.gguf", &path).unwrap();
    assert_refused(&path, &path, "a link to moved.gguf");
}

#[test]
fn files_that_are_published_beside_a_model_are_identified() {
    let (_folder, path) = single_file();
    for (kind, tensors, cause) in [
        ("adapter", &["blk.0.a"][..], "an adapter"),
        ("imatrix", &["blk.0.a"], "an importance matrix"),
        ("mmproj", &["v.blk.0.a"], "a vision encoder"),
        ("model", &[], "no weights"),
        ("model", &["token_embd", "blk.48.nextn.enorm"], "only a draft head; give it as `mtp`"),
    ] {
        let mut writer = Writer::default();
        writer.key("general.type", kind);
        tensors.iter().for_each(|&name| _ = writer.tensor(name, &[0], Format::F32));
        writer.create(&path).unwrap().finish().unwrap();
        let message = mistakes::check_is_model(&Gguf::open(&path).unwrap()).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn counts_past_a_limit_are_refused_before_anything_is_allocated() {
    let huge = (1_u64 << 60).to_le_bytes();
    let cases = [
        ("GGUF", 4, "tensors, more than the limit"),
        ("GGUF", 12, "keys, more than the limit"),
        ("name", 4, "larger than the limit"),
        ("sizes", 8, "items, more than the limit"),
        ("experts", 4, "impossible shape"),
        ("head", 24, "bytes are missing"),
    ];
    for (landmark, distance, cause) in cases {
        let (_folder, path) = single_file();
        patch(&path, landmark, distance, &huge);
        assert_refused(&path, &path, cause);
    }
}

#[test]
fn a_refused_format_is_named_only_when_its_tensor_is_wanted() {
    let (_folder, path) = single_file();
    patch(&path, "head", 20, &[15]);
    let gguf = Gguf::open(&path).unwrap();
    assert!(gguf.tensor("norm").is_ok());
    assert!(gguf.tensor("head").unwrap_err().to_string().contains("tensor head: the format Q8_K is not supported"));
}

#[test]
fn any_shard_opens_the_model() {
    let (_folder, paths) = shards();
    for path in &paths {
        assert_whole(path);
        assert_eq!(Gguf::open(path).unwrap().path(), paths[0]);
        assert_eq!(Gguf::open(path).unwrap().name().unwrap(), "model");
    }
}

#[test]
#[cfg(unix)]
fn a_shard_opens_the_model_through_links() {
    let (_folder, paths) = shards();
    let links = tempdir().unwrap();
    for (index, path) in paths.iter().enumerate() {
        let link = links.path().join(format!("{index}.gguf"));
        symlink(path, &link).unwrap();
        assert_whole(&link);
    }
    // As in a download cache, where only the links have the shards' names.
    for (index, path) in paths.iter().enumerate() {
        let blob = links.path().join(format!("blob{index}"));
        fs::rename(path, &blob).unwrap();
        symlink(&blob, path).unwrap();
    }
    assert_whole(&paths[1]);
    assert_whole(&links.path().join("2.gguf"));
}

#[test]
fn a_name_like_a_shard_s_does_not_make_one() {
    let (folder, path) = single_file();
    let misleading = folder.path().join("model-00002-of-00003.gguf");
    fs::rename(path, &misleading).unwrap();
    assert_whole(&misleading);
}

#[test]
fn a_missing_foreign_or_renamed_shard_is_named() {
    let (folder, paths) = shards();
    fs::copy(&paths[1], &paths[2]).unwrap();
    assert_refused(&paths[0], &paths[2], "not shard 3");

    let (mut other, data) = model();
    let foreign = other.tensor("extra", &[0], Format::F32).write_split(&folder.path().join("other"), &[0, 2, 2], &data);
    fs::rename(&foreign.unwrap()[2], &paths[2]).unwrap();
    assert_refused(&paths[0], &paths[2], "not shard 3");

    let recut = model().0.write_split(&folder.path().join("recut"), &[0, 1, 2], &data).unwrap();
    fs::rename(&recut[2], &paths[2]).unwrap();
    assert_refused(&paths[0], &paths[0], "from another model");

    fs::remove_file(&paths[2]).unwrap();
    assert_refused(&paths[1], &paths[2], "shard 3 of 3 is missing");

    let renamed = folder.path().join("model.gguf");
    fs::rename(&paths[0], &renamed).unwrap();
    assert_refused(&renamed, &renamed, "must end in -00001-of-00003.gguf");
}

#[test]
fn fuzz_a_damaged_header_is_refused_or_yields_tensors_that_can_be_read() {
    let (_folder, paths) = shards();
    let originals: Vec<Vec<u8>> = paths.iter().map(|path| fs::read(path).unwrap()).collect();
    fuzz(5000, |random| {
        let victim = random.usize(..paths.len());
        let mut bytes = originals[victim].clone();
        damage(&mut bytes, random);
        fs::write(&paths[victim], bytes).unwrap();
        match Gguf::open(&paths[random.usize(..paths.len())]) {
            Ok(gguf) => {
                for rows in TENSORS.iter().filter_map(|(name, ..)| Some(gguf.tensor(name).ok()??.rows)) {
                    rows.read(0, &mut vec![0; rows.bytes()]).unwrap();
                }
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::File),
        }
        fs::write(&paths[victim], &originals[victim]).unwrap();
    });
}

/// Beyond the container: the sizes, tokenizer and template that a header holds, as the engine uses them.
#[test]
fn fuzz_a_damaged_model_is_refused_or_answers() {
    let folder = tempdir().unwrap();
    let models = ["qwen4exp-tiny", "qwen35moe-tiny"].map(|name| {
        let path = folder.path().join(name);
        let mut header = fs::read(strata_sim::repository().join("fixtures").join(name).join("model.gguf")).unwrap();
        fs::write(&path, &header).unwrap();
        let gguf = Gguf::open(&path).unwrap();
        header.truncate(gguf.tensors.values().map(|(_, entry)| entry.offset as usize).min().unwrap());
        // Most damage to a name only hides its key, so the values get a share of their own.
        let end_of =
            |key: &String| header.windows(key.len()).position(|bytes| bytes == key.as_bytes()).unwrap() + key.len();
        let mut values: Vec<usize> = gguf.keys.keys().map(|key| end_of(key) + size_of::<u32>()).collect();
        values.sort_unstable();
        (path, header, values)
    });
    let mut request = Request::ask("hello");
    request.max_tokens = Some(3);
    let mut config = Config::new();
    for (key, value) in [("backend", "cpu"), ("threads", "1"), ("max_context", "64")] {
        config.set(key, value).unwrap();
    }
    fuzz(150, |random| {
        let (path, header, values) = &models[random.usize(..models.len())];
        let mut header = header.clone();
        let value = values[random.usize(..values.len())];
        let part = [0..header.len(), value..value + 4, value..value + 4, value..value + 32][random.usize(..4)].clone();
        damage(&mut header[part], random);
        fs::File::options().write(true).open(path).unwrap().write_all(&header).unwrap();

        config.set("model", path.to_str().unwrap()).unwrap();
        let answer = Engine::open(&config).and_then(|engine| engine.submit(&request)?.read_all(|_| Ok(())));
        if let Err(error) = answer {
            assert_ne!(error.kind(), ErrorKind::Internal, "{error}");
        }
    });
}

/// Saved conversations hold it, so it must not change.
#[test]
fn a_fingerprint_is_the_same_on_every_system() {
    let copy = strata_sim::TempFile::default();
    fs::write(&copy, fs::read(strata_sim::released("granite.gguf")).unwrap()).unwrap();
    let modified = std::time::UNIX_EPOCH + std::time::Duration::new(1_800_000_000, 123_456_789);
    fs::File::options().write(true).open(&copy).unwrap().set_modified(modified).unwrap();
    let mut fingerprint = super::Fingerprint::default();
    Gguf::open(copy.path()).unwrap().fingerprint(&mut fingerprint);
    assert_eq!(fingerprint.finish(), 12_342_727_857_567_326_836);
}
