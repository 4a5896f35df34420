//! Run configs as people save them. The layers that need a process of their own are tested with the command.

use std::path::Path;

use strata_core::{Config, ErrorKind, Estimate, Hardware, Log, Offload, Plan, Result, Source, Survey};

fn load(folder: &Path, text: &str) -> Result<Config> {
    std::fs::write(folder.join("strata.toml"), text).unwrap();
    let mut config = Config::load(Some(&folder.join("strata.toml")))?;
    config.ignore_environment();
    Ok(config)
}

fn values(config: &Config) -> Vec<String> {
    config.settings().unwrap().into_iter().map(|setting| setting.value).collect()
}

#[test]
fn a_config_means_the_same_however_it_is_typed() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("a.gguf").display().to_string();
    let home = std::env::home_dir().unwrap();
    let clean = format!(
        "model = '{model}'\nmtp = '{}'\nmax_context = 8192\nreproducible = true\npcie_frac = 0.5\nkv = 'int8'\n",
        home.join("b.gguf").display()
    );
    let expected = values(&load(folder.path(), &clean).unwrap());
    for typed in [
        format!("\u{feff}# mine\r\n\r\n{}", clean.replace('\n', "  \r\n")),
        "model = 'a.gguf'\nmtp = '~/b.gguf'\nmax-context = '8192'\nreproducible = 1\npcie_frac = '.5'\nKV = 'INT8'"
            .into(),
        "model = 'a.gguf'\nmtp = '~/b.gguf'\nmax_context = 8_192.0\nreproducible = 'On'\n\
         [env]\nSTRATA_PCIE_FRAC = 0.5\nSTRATA_KV = ' int8'"
            .into(),
    ] {
        assert_eq!(values(&load(folder.path(), &typed).unwrap()), expected, "{typed}");
    }
}

#[test]
fn a_config_means_the_same_as_notepad_and_powershell_save_it() {
    let folder = tempfile::tempdir().unwrap();
    let clean = r#"
        model = 'D:\new\模型.gguf'
        lora = ['C:\Users\Zoë\a.gguf', '\\nas\share\b.gguf', 'E:\c.gguf']
        system_prompt = "Q:\nA:"
    "#;
    let config = load(folder.path(), clean).unwrap();
    assert_eq!(config.get("system_prompt").unwrap().value, "Q:\nA:");
    // Explorer's "Copy as path" gives double quotes, between which TOML takes a backslash for an escape.
    let pasted = clean.replace('\'', "\"").replace(r"E:\", r"E:\\").replace('\n', "\r\n");
    let path = folder.path().join("strata.toml");
    std::fs::write(&path, Vec::from_iter(format!("\u{feff}{pasted}").encode_utf16().flat_map(u16::to_le_bytes)))
        .unwrap();
    assert_eq!(values(&Config::load(Some(&path)).unwrap()), values(&config));
    #[cfg(windows)]
    assert_eq!(config.get("lora").unwrap().value, r"C:\Users\Zoë\a.gguf;\\nas\share\b.gguf;E:\c.gguf");
}

#[test]
fn a_bad_config_names_its_file_key_and_cause() {
    let folder = tempfile::tempdir().unwrap();
    for (text, cause) in [
        ("max_contxt = 5", "did you mean max_context?"),
        ("context = 5", "did you mean max_context?"),
        ("spec = 9", "spec cannot be \"9\": expected a whole number from 1 to 8"),
        ("kv = 'q4'", "fp16, int8"),
        ("\nspec = ", "line 2"),
        ("version = 2", "only version 1"),
        ("[engine]\nspec = 2", "unknown table [engine]"),
        ("[env]\nSTRATA_SPEC = 'many'", "STRATA_SPEC cannot be"),
        (&"#".repeat(2 << 20), "longer than the limit"),
    ] {
        let error = load(folder.path(), text).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains("strata.toml") && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn another_model_leaves_the_installed_models_keys_behind() {
    let folder = tempfile::tempdir().unwrap();
    let mut config = load(folder.path(), "model = 'a.gguf'\nmtp = 'b.gguf'\nmax_context = 99\nspec = 3").unwrap();
    let sources = |config: &Config| ["mtp", "max_context", "spec"].map(|key| config.get(key).unwrap().source);
    config.set("model", folder.path().join("a.gguf").to_str().unwrap()).unwrap();
    assert_eq!(sources(&config), [Source::Config; 3]);
    config.set("model", "other.gguf").unwrap();
    assert_eq!(sources(&config), [Source::Default, Source::Default, Source::Config]);
}

#[test]
fn every_value_that_is_shown_can_be_set() {
    let mut config = Config::new();
    let before = values(&config);
    config.settings().unwrap().iter().for_each(|setting| config.set(setting.key, &setting.value).unwrap());
    assert_eq!(values(&config), before);
}

#[test]
fn the_originals_switches_are_explained_and_are_no_settings() {
    let mut config = Config::new();
    for key in "lfuse expert_v2 tsum mmvf_rows qfuse gdn_split attn_lanecell ple_batch q8_packed q6_packed".split(' ') {
        assert!(config.settings().unwrap().iter().all(|setting| setting.key != key));
        let error = config.set(key, "1").unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains("of the original Strata"), "{error}");
    }
}

#[test]
fn a_stored_config_with_the_originals_switches_opens_whole_and_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let expected = values(&load(folder.path(), "spec = 3\nthreads = 2").unwrap());
    let stored = "version = 1\nlfuse = 'built in'\nspec = 3\nGDN-Split = 'not applicable'\nSTRATA_TSUM = false\n\
                  [env]\nSTRATA_QFUSE = 1\nSTRATA_THREADS = 2";
    let config = load(folder.path(), stored).unwrap();
    assert_eq!(values(&config), expected);
    assert_eq!(std::fs::read_to_string(config.path().unwrap()).unwrap(), stored);
    let warnings: Vec<_> = config.warnings().collect();
    let is_explained = |warning: &str| warning.starts_with("STRATA_QFUSE") && warning.contains("original Strata");
    assert!(matches!(warnings[..], [warning] if is_explained(warning)), "{warnings:?}");
}

#[test]
fn an_estimate_has_the_plans_context_and_nearly_its_ram() {
    let Some(model) = strata_sim::real_model("granite-q8_0") else { return };
    let survey = Survey::of_gguf(&model).unwrap();
    let folder = tempfile::tempdir().unwrap();
    for context in ["'auto'", "4096"] {
        let least = "backend = 'cpu'\nthreads = 2\nparked_mib = 0\nrequest_memory_mib = 16\nresident_budget_gib = 2";
        let config = load(folder.path(), &format!("model = {model:?}\nmax_context = {context}\n{least}")).unwrap();
        let plan = Plan::new(&config, &Log::default()).unwrap();
        for (percent, offload) in [(102, Offload::InRam), (85, Offload::OnDisk)] {
            let mut hardware = Hardware::default();
            hardware.ram_bytes = plan.ram_bytes * percent / 100;
            let estimate = Estimate::new(&survey, &config, hardware).unwrap();
            assert_eq!((estimate.context, estimate.offload), (plan.context as u64, offload), "{plan:?}");
        }
    }
}
