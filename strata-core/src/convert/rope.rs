//! Carries the rotary position embedding over, with its scaling for long contexts.

use std::f64::consts::TAU;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::layout::{Care, Layout};
use super::source::Source;
use crate::Result;
use crate::error::{ensure, error};

#[derive(Default, Deserialize)]
pub struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    pub rope_theta: Option<f64>,
    pub partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<u32>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    truncate: Option<bool>,
    attention_factor: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    pub mrope_section: Option<Vec<i32>>,
    /// Text has the same position on all axes, so their order does not matter.
    #[serde(rename = "mrope_interleaved")]
    _mrope_interleaved: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Rope {
    /// `key` is for errors.
    pub fn parse(key: &str, json: &Value) -> Result<Self> {
        let rope =
            Option::<Self>::deserialize(json).map_err(|cause| error!(File, "{key}: {cause}"))?.unwrap_or_default();
        let unknown = rope.others.iter().find(|(_, value)| !value.is_null() && value.as_f64() != Some(1.0));
        let is_unused = rope.kind() == "default" && rope.factor.is_some_and(|factor| factor != 1.0);
        match unknown.map(|(name, _)| name.as_str()).or(is_unused.then_some("factor")) {
            Some(name) => Err(error!(File, "{key}.{name:.50} is not supported")),
            None => Ok(rope),
        }
    }

    /// transformers 5 moved `rope_scaling` and some keys into `rope_parameters`, and a file may have both.
    pub fn of(Layout { config, .. }: &Layout) -> Result<Self> {
        let [old, new] = ["rope_scaling", "rope_parameters"].map(|key| Self::parse(key, config.peek(key)));
        let [old, new] = [old?, new?];
        let theta = new.rope_theta.or(old.rope_theta).or(config.optional("rope_theta")?);
        let part =
            new.partial_rotary_factor.or(old.partial_rotary_factor).or(config.optional("partial_rotary_factor")?);
        let is_old = old.kind() != "default" || config.peek("rope_parameters").is_null();
        Ok(Self { rope_theta: theta, partial_rotary_factor: part, ..if is_old { old } else { new } })
    }

    pub fn kind(&self) -> &str {
        self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default")
    }

    /// For a family that turns all of `width` values.
    pub fn write_whole(&self, layout: &mut Layout, width: usize) -> Result<()> {
        let part = self.partial_rotary_factor.unwrap_or(1.0);
        ensure!(part == 1.0, File, "partial_rotary_factor is {part}, which is not supported");
        self.write(layout, width, 1.0)
    }

    /// For heads of `width` values, of which the family turns `usual_part`.
    pub fn write(&self, layout: &mut Layout, width: usize, usual_part: f64) -> Result<()> {
        let turned = (width as f64 * self.partial_rotary_factor.unwrap_or(usual_part)) as usize;
        ensure!(
            (2..=width).contains(&turned) && turned.is_multiple_of(2),
            File,
            "RoPE cannot turn {turned} of {width} values"
        );
        let base = self.rope_theta.unwrap_or(1e4);
        layout.count("rope.dimension_count", turned);
        layout.key("rope.freq_base", base as f32);
        let kind = self.kind();
        ensure!(
            ["default", "linear", "yarn", "llama3"].contains(&kind),
            File,
            "the RoPE scaling {kind:.50} is not supported"
        );
        if kind == "default" {
            return Ok(());
        }
        let factor = self.factor.filter(|&factor| factor > 0.0);
        let factor = factor.ok_or_else(|| error!(File, "the RoPE scaling {kind} has no positive factor"))?;
        let context = layout.config.require("max_position_embeddings")?;
        let context = self.original_max_position_embeddings.unwrap_or(context);
        if kind == "llama3" {
            ensure!(layout.architecture == "llama", File, "the RoPE scaling llama3 is supported only in Llama");
            let divisors = self.llama3_divisors(turned / 2, base, factor, context.into());
            layout.push("rope_freqs.weight", &[turned / 2], Care::Exact, Source::Computed(divisors));
            return Ok(());
        }
        layout.key("rope.scaling.type", kind);
        layout.key("rope.scaling.factor", factor as f32);
        if kind == "yarn" { self.write_yarn(layout, context) } else { Ok(()) }
    }

    /// Pairs that turn often within the original context keep their frequency, and slow ones take the whole factor.
    fn llama3_divisors(&self, pairs: usize, base: f64, factor: f64, context: f64) -> Vec<f32> {
        let few = self.low_freq_factor.unwrap_or(1.0);
        let many = self.high_freq_factor.unwrap_or(4.0);
        let divisor = |pair: usize| {
            let turns = context * base.powf(-(pair as f64) / pairs as f64) / TAU;
            let kept = ((turns - few) / (many - few)).clamp(0.0, 1.0);
            (kept + (1.0 - kept) / factor).recip() as f32
        };
        (0..pairs).map(divisor).collect()
    }

    fn write_yarn(&self, layout: &mut Layout, context: u32) -> Result<()> {
        // GGUF has a key for only one of the two, and only DeepSeek's attention reads it.
        let fits = self.mscale == self.mscale_all_dim && (self.mscale.is_none() || layout.architecture == "deepseek2");
        ensure!(fits, File, "these values of mscale and mscale_all_dim are not supported");
        layout.key("rope.scaling.original_context_length", context);
        self.truncate.into_iter().for_each(|truncates| layout.key("rope.scaling.yarn_truncate", truncates));
        for (key, real) in [
            ("rope.scaling.yarn_beta_fast", self.beta_fast),
            ("rope.scaling.yarn_beta_slow", self.beta_slow),
            ("rope.scaling.yarn_attn_factor", self.attention_factor),
            ("rope.scaling.yarn_log_multiplier", self.mscale_all_dim.map(|scale| 0.1 * scale)),
        ] {
            real.into_iter().for_each(|real| layout.key(key, real));
        }
        Ok(())
    }
}
