//! Model files that change under an open engine.

use std::fs::{self, File};
use std::path::Path;

use strata_core::files::replace;
use strata_core::{Config, Engine, ErrorKind};

use crate::support::{Answer, Machine, QWEN4, ask, fixture, greedy, tokens};

on_every_backend!(a_file_that_is_written_to_fails_with_the_cause, a_file_that_is_replaced_answers_as_before);

type Change<'a> = &'a dyn Fn(&Path);

fn original() -> Vec<u8> {
    fs::read(fixture(QWEN4, "model.gguf")).unwrap()
}

/// A sound model of the same size, with the signs of most weights flipped.
fn other_weights() -> Vec<u8> {
    let mut bytes = original();
    bytes.iter_mut().skip(100_003).step_by(4).for_each(|byte| *byte ^= 0x80);
    bytes
}

fn a_file_that_is_written_to_fails_with_the_cause(machine: &Machine) {
    let overwrite = |path: &Path| fs::write(path, other_weights()).unwrap();
    let truncate = |path: &Path| fs::write(path, "").unwrap();
    let keep_the_time = |path: &Path| {
        let modified = path.metadata().unwrap().modified().unwrap();
        overwrite(path);
        File::open(path).unwrap().set_modified(modified).unwrap();
    };
    let changes: [(Change, &str); 4] =
        [(&overwrite, ""), (&keep_the_time, ""), (&truncate, ""), (&truncate, "resident_budget_gib=0")];
    for (change, settings) in changes {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("m.gguf");
        fs::write(&path, original()).unwrap();
        let engine = machine.open_file(&path, settings);
        ask(&engine, &greedy(&tokens(1, 4), 2));
        if cfg!(windows) {
            return assert!(fs::write(&path, "").is_err() && fs::read(&path).unwrap() == original());
        }
        change(&path);
        for _ in 0..2 {
            let error = engine.submit(&greedy(&tokens(2, 4), 2)).and_then(|stream| Answer::read(&stream)).unwrap_err();
            assert!(error.kind() == ErrorKind::File && error.to_string().contains("m.gguf: the file was changed"));
        }
        assert!(engine.health().is_err());
    }
}

fn a_file_that_is_replaced_answers_as_before(machine: &Machine) {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    fs::write(at("m.gguf"), original()).unwrap();
    let engine = machine.open_file(&at("m.gguf"), "prompt_cache=0");
    let request = greedy(&tokens(1, 4), 2);
    let before = ask(&engine, &request);

    let permissions = at("m.gguf").metadata().unwrap().permissions();
    fs::set_permissions(at("m.gguf"), permissions).unwrap();
    fs::hard_link(at("m.gguf"), at("backup.gguf")).unwrap();
    assert_eq!(ask(&engine, &request), before);
    fs::write(at("new.gguf"), other_weights()).unwrap();
    replace(&at("new.gguf"), &at("m.gguf")).unwrap();
    fs::remove_file(at("backup.gguf")).unwrap();
    assert_eq!(ask(&engine, &request), before);
}

#[test]
fn a_path_may_be_long_and_in_any_script() {
    let folder = tempfile::tempdir().unwrap();
    let deep = folder.path().join(["My Modèles 模型 😀"; 20].join("/"));
    fs::create_dir_all(&deep).unwrap();
    fs::write(deep.join("m.gguf"), original()).unwrap();
    let text = "model = 'm.gguf'\nconversation_dir = 'saved'\nbackend = 'cpu'\nmax_context = 64";
    fs::write(deep.join("strata.toml"), text).unwrap();
    let engine = Engine::open(&Config::load(Some(&deep.join("strata.toml"))).unwrap()).unwrap();
    let request = greedy(&tokens(1, 40), 2);
    assert_eq!(ask(&engine, &request), ask(&Machine::cpu().open(QWEN4, ""), &request));
    drop(engine);
    assert_eq!(fs::read_dir(deep.join("saved")).unwrap().count(), 1);
}
