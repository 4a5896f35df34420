//! `yarn_factor`, which stretches a model's RoPE over more positions than it was trained for.

use crate::Result;
use crate::config::Settings;
use crate::error::{ensure, error};
use crate::gguf::Gguf;

/// Gives a file the keys that it would have if its checkpoint had asked for YaRN.
pub fn apply(gguf: &mut Gguf, &Settings { yarn_factor: factor, .. }: &Settings) -> Result<()> {
    if factor == 1.0 {
        return Ok(());
    }
    let architecture: String = gguf.require("general.architecture")?;
    let key = |name: &str| format!("{architecture}.{name}");
    let path = gguf.path().display();
    let is_set = |name| gguf.get::<f32>(&key(name)).map(|factor| !matches!(factor, None | Some(0.0 | 1.0)));
    let is_scaled = match gguf.get::<String>(&key("rope.scaling.type"))?.as_deref() {
        Some("none") => false,
        Some("longrope") => true,
        _ => is_set("rope.scaling.factor")? || is_set("rope.scale_linear")?,
    };
    ensure!(
        !is_scaled && gguf.tensor("rope_freqs.weight")?.is_none(),
        Config,
        "yarn_factor is {factor}, but {path} scales its RoPE already; leave yarn_factor at 1"
    );
    let trained = gguf.get::<u32>(&key("context_length"))?.filter(|&positions| positions > 0);
    let trained = trained.ok_or_else(|| error!(Config, "yarn_factor is set, but {path} does not give its context"))?;
    gguf.replace_key(&key("rope.scaling.type"), "yarn".into());
    gguf.replace_key(&key("rope.scaling.factor"), factor.into());
    gguf.replace_key(&key("rope.scaling.original_context_length"), trained.into());
    gguf.replace_key(&key("context_length"), ((f64::from(trained) * f64::from(factor)) as u32).into());
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::gpu::driver::testing::config;
    use crate::model::tests::{FIXTURES, fixture, repack};
    use crate::{Engine, ModelInfo};

    fn open(model: &Path, words: &str) -> crate::Result<Engine> {
        let config = config(&[("model", model.display().to_string())], &format!("backend=cpu threads=1 {words}"));
        let engine = Engine::open(&config)?;
        assert_eq!(ModelInfo::open(&config)?.context, engine.plan().context);
        Ok(engine)
    }

    #[test]
    fn the_setting_does_what_a_files_own_keys_do_and_is_refused_beside_them() {
        let copy = |is_stretched: bool| {
            repack::edit(&fixture(FIXTURES[0], "model.gguf"), |architecture, keys, _| {
                keys.key(format!("{architecture}.context_length"), if is_stretched { 128_u32 } else { 32 });
                if is_stretched {
                    keys.key(format!("{architecture}.rope.scaling.type"), "yarn");
                    keys.key(format!("{architecture}.rope.scaling.factor"), 4_f32);
                    keys.key(format!("{architecture}.rope.scaling.original_context_length"), 32_u32);
                }
            })
        };
        let [plain, stretched] = [false, true].map(copy);
        let perplexity = |model: &Path, words| {
            let engine = open(model, words).unwrap();
            assert_eq!(engine.plan().context, 128);
            engine.score(&Vec::from_iter(100..200)).unwrap().perplexity()
        };
        let expected = perplexity(stretched.path(), "");
        assert_eq!(perplexity(plain.path(), "yarn_factor=4"), expected);
        assert_ne!(perplexity(plain.path(), "max_context=128"), expected);

        for scaled in [stretched.path(), &fixture("llama3-tiny", "model.gguf")] {
            let refusal = open(scaled, "yarn_factor=2").err().unwrap().to_string();
            assert!(refusal.contains("scales its RoPE already"), "{refusal}");
        }
    }
}
