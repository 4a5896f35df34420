//! No command damages a file that is in use, and a rerun mends one that is damaged.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;

use crate::support::checkpoint::write_checkpoint;
use crate::support::server::Server;
use crate::support::{Ran, Sandbox, copy, inventory, tiny_model};

/// Flips a byte, this far through a file.
fn damage(path: &Path, share: f64) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let offset = (file.metadata().unwrap().len() as f64 * share) as u64;
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
}

/// The same as a disk does it, which leaves the file's time as it was.
fn damage_silently(path: &Path, share: f64) {
    let modified = path.metadata().unwrap().modified().unwrap();
    damage(path, share);
    File::open(path).unwrap().set_modified(modified).unwrap();
}

#[test]
fn converts_to_one_output_each_leave_a_whole_model() {
    let machine = Sandbox::new();
    write_checkpoint(&machine.home.join("ck"), 30_000);
    let types = ["f16", "q8_0", "q4_k"];
    let whole = types.map(|kind| {
        machine.run(&format!("convert ck alone.gguf --type {kind}")).succeeds();
        fs::read(machine.home.join("alone.gguf")).unwrap()
    });
    let rivals = types.map(|kind| machine.command("convert ck out/m.gguf --type").arg(kind).spawn().unwrap());
    for rival in rivals {
        Ran::from(rival.wait_with_output().unwrap()).succeeds();
        assert!(whole.contains(&fs::read(machine.home.join("out/m.gguf")).unwrap()));
    }
    assert_eq!(inventory(&machine.home.join("out")).len(), 1);
}

#[test]
fn convert_overwrites_no_file_of_its_checkpoint() {
    let machine = Sandbox::new();
    write_checkpoint(&machine.home.join("ck"), 8);
    symlink("ck", machine.home.join("link")).unwrap();
    fs::hard_link(machine.home.join("ck/model.safetensors"), machine.home.join("hard")).unwrap();
    let before = inventory(&machine.home);
    for out in ["ck/model.safetensors", "link/config.json", "ck/../ck/tokenizer.json", "hard", "ck/chat_template.jinja"]
    {
        machine.run(&format!("convert ck {out}")).exits(2).says("would overwrite the input");
    }
    machine.run("convert ck ck").exits(2).says("not a regular file");
    assert_eq!(inventory(&machine.home), before);
    machine.run("convert ck ck/model.gguf").succeeds();
}

#[test]
fn the_report_of_a_check_overwrites_no_part_of_the_install() {
    let machine = Sandbox::with_release();
    copy(&tiny_model(), &machine.home.join("m.gguf"));
    machine.run("--yes --model m.gguf").succeeds();
    let before = inventory(&machine.home);
    for report in ["m.gguf", ".local/share/strata/etc/strata.toml", ".local/share/strata/bin/strata"] {
        machine.run(&format!("check --report {report}")).exits(2).says("would overwrite the input");
    }
    assert_eq!(inventory(&machine.home), before);
}

#[test]
fn a_rerun_mends_a_damaged_download() {
    let mut machine = Sandbox::with_release();
    let server = Server::start();
    let model = fs::read(tiny_model()).unwrap();
    server.add_repository("some/model", &[("tiny.gguf", &model)]);
    server.add_repository("some/draft", &[("head.gguf", &model)]);
    machine.connect(&server);
    let [path, draft] = ["some/model", "some/draft"].map(|name| machine.download(name));
    // In the header, and in the weights.
    for share in [0.0, 0.9] {
        damage_silently(&path, share);
        machine.run("download some/model --offline").exits(2).says("is damaged");
        assert!(fs::read(machine.download("some/model")).unwrap() == model);
    }

    machine.run("--yes --model some/model --mtp some/draft").succeeds();
    for file in [&path, &draft] {
        damage(file, 0.9);
        machine.run("--yes").succeeds().says("will be fetched again");
        assert!(fs::read(file).unwrap() == model);
    }
    damage_silently(&path, 0.9);
    machine.run("doctor").exits(2).says("tiny.gguf is damaged");
}

#[test]
fn a_rerun_mends_a_damaged_conversion() {
    let machine = Sandbox::new();
    write_checkpoint(&machine.home.join("ck"), 8);
    let whole = fs::read(machine.download("ck")).unwrap();
    damage_silently(&machine.download("ck"), 0.9);
    assert!(fs::read(machine.download("ck")).unwrap() == whole);
}

#[test]
fn a_purge_names_what_it_deletes_and_keeps_what_another_install_uses() {
    let machine = Sandbox::with_release();
    let [shared, own] = ["shared", "own"].map(|name| {
        write_checkpoint(&machine.home.join(name), 8);
        machine.download(name).display().to_string()
    });
    for prefix in ["first", "second"] {
        machine.run(&format!("--yes --model shared --prefix {prefix}")).succeeds();
    }
    let before = inventory(&machine.home);
    let question = machine.run("uninstall --purge --prefix first").exits(2).says("delete these builds");
    question.says(&format!("deletes {own}")).says(&format!("keeps   {shared}")).says("second uses it");
    assert_eq!(inventory(&machine.home), before);

    fs::rename(machine.home.join("second"), machine.home.join("moved")).unwrap();
    machine.run("uninstall --purge --yes --prefix first").succeeds();
    assert!(Path::new(&shared).exists() && !Path::new(&own).exists());
    machine.run("uninstall --purge --yes --prefix moved").succeeds();
    assert!(!machine.home.join(".cache/strata").exists());
}
