//! Fetching and finding models, with the names and places of Windows.

use std::fs;

use serde_json::json;

use crate::support::server::{Fault, Server};
use crate::support::{Sandbox, inventory, write};

fn model() -> Vec<u8> {
    fs::read(strata_sim::released("granite.gguf")).unwrap()
}

#[test]
fn a_download_resumes_needs_no_links_and_is_removed_below_a_long_path() {
    let mut machine = Sandbox::new();
    let cache = machine.home.join(["Zoë's 模型 and so on"; 14].join(r"\"));
    let server = Server::start();
    // The server spoils only a large answer.
    let model = [model(), vec![0; 1 << 20]].concat();
    server.add_repository("some/model", &[("Q8_0/tiny.gguf", &model)]);
    server.state().faults.extend([Fault::None, Fault::Cut(5000), Fault::Status("404 Not Found")]);
    machine.connect(&server);
    machine.set("HF_HUB_CACHE", &cache);
    machine.set("HF_HUB_DISABLE_SYMLINKS", "1");

    machine.run("download some/model").exits(1);
    let path = machine.download("some/model");
    assert_eq!(server.state().requests.last().unwrap().2, 5000);
    assert!(fs::read(&path).unwrap() == model && !path.to_str().unwrap().contains('/'));
    assert_eq!(inventory(&cache).len(), 2, "the model and its branch");
    assert_eq!(machine.run("locate some/model").succeeds().stdout.trim(), path.to_str().unwrap());
    machine.run("remove tiny --yes").succeeds();
    assert!(!path.exists());
}

#[test]
fn a_name_from_the_hub_that_windows_would_misread_is_refused() {
    let mut machine = Sandbox::new();
    let server = Server::start();
    machine.connect(&server);
    for name in [r"..\..\out.gguf", "a:b.gguf", "nul.gguf", "COM1.gguf", "what?.gguf", "dot./a.gguf"] {
        server.add_repository("some/model", &[(name, &model())]);
        machine.run("download some/model").exits(2).says("is not supported");
    }
    assert_eq!(inventory(&machine.home).len(), 0);
}

#[test]
fn the_models_of_other_programs_are_found_where_they_are_kept_on_windows() {
    let machine = Sandbox::new();
    let manifest = json!({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:ab"}]});
    write(&machine.home.join(r".ollama\models\manifests\registry.ollama.ai\library\one\3b"), manifest.to_string());
    let held = [
        ("one:3b", r".ollama\models\blobs\sha256-ab"),
        ("two", r".lmstudio\models\some\Two-GGUF\Two.gguf"),
        ("three", r"AppData\Local\llama.cpp\three.gguf"),
        ("four", r".cache\huggingface\hub\models--some--four\snapshots\0\four.gguf"),
    ];
    held.iter().for_each(|(_, file)| write(&machine.home.join(file), model()));
    let listed: Vec<serde_json::Value> = serde_json::from_str(&machine.run("models --json").succeeds().stdout).unwrap();
    for (name, file) in held {
        let found = listed.iter().find(|model| model["name"] == name).expect(name);
        assert_eq!((&found["path"], &found["fit"]), (&json!(machine.home.join(file)), &json!("ram")));
    }
}

#[test]
fn a_folder_is_taken_as_powershell_completes_it_and_a_missing_drive_is_named() {
    let machine = Sandbox::new();
    let path = machine.home.join(r"My models\tiny.gguf");
    write(&path, model());
    let located = crate::support::run(machine.command("locate").arg(r#".\My models""#)).succeeds().stdout;
    assert_eq!(located.trim(), path.to_str().unwrap());
    machine.run(r"kernels --arch sm_89 --out B:\kernels").exits(2).says("its drive is not there");
}
