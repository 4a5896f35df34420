//! Reads a file's rotary position embedding, with its scaling for long contexts.

use std::f64::consts::TAU;

use super::binder::Binder;
use crate::Result;
use crate::backend::{Pairing, Rope};

/// What a family's files leave unsaid about their RoPE.
#[derive(Clone, Copy)]
pub struct Convention {
    pub pairing: Pairing,
    /// Whether YaRN's ramp starts and ends on whole pairs.
    pub truncates: bool,
}

impl From<Pairing> for Convention {
    fn from(pairing: Pairing) -> Self {
        Self { pairing, truncates: true }
    }
}

/// For heads of `width` values, from the keys that end in `suffix`.
pub fn unscaled(binder: &Binder, suffix: &str, width: usize, pairing: Pairing) -> Result<Rope> {
    let key = format!("rope.dimension_count{suffix}");
    let turned = binder.size_or(&key, width)?;
    binder.check(
        turned.is_multiple_of(2) && turned <= width,
        format_args!("{key} is {turned}, which does not suit heads of {width}"),
    )?;
    Ok(Rope::new(turned / 2, base(binder, suffix)?, pairing))
}

/// For heads of `width` values, scaled as the file says.
pub fn scaled(binder: &mut Binder, width: usize, convention: Convention) -> Result<Rope> {
    let plain = unscaled(binder, "", width, convention.pairing)?;
    let pairs = plain.pairs();
    let factor = factor(binder)?;
    let mut table = "rope_freqs";
    let (divisors, magnitude) = match kind(binder)?.as_str() {
        "none" | "linear" => (vec![factor; pairs], 1.0),
        "yarn" => (yarn_divisors(binder, pairs, convention)?, yarn_magnitude(binder)?),
        "longrope" => {
            // One table serves a whole conversation, so it is the one that reaches the model's context.
            let is_long = binder.key::<usize>("context_length")? > original_context(binder)?;
            let tables = ["rope_factors_short", "rope_factors_long"];
            table = tables[usize::from(is_long)];
            binder.global(|binder| {
                tables.iter().for_each(|name| binder.excuse(name));
                binder.check(binder.has(table)?, format_args!("rope.scaling.type is longrope, but {table} is missing"))
            })?;
            (vec![1.0; pairs], 1.0)
        }
        other => return Err(binder.fault(format_args!("rope.scaling.type is {other:?}, which is not supported"))),
    };
    let listed = binder
        .global(|binder| if binder.has(table)? { binder.values(table, &[pairs]) } else { Ok(vec![1.0; pairs]) })?;
    binder.check(
        listed.iter().all(|&divisor| divisor > 0.0),
        format_args!("{table} holds a factor that is not positive"),
    )?;
    let divisors = divisors.into_iter().zip(listed).map(|(divisor, listed)| divisor * f64::from(listed));
    Ok(Rope {
        frequencies: plain.frequencies.iter().zip(divisors).map(|(frequency, divisor)| frequency / divisor).collect(),
        magnitude: magnitude * binder.scale_or("rope.scaling.attn_factor", 1.0)?,
        sections: sections(binder)?,
        ..plain
    })
}

/// The pairs that turn with each of an image's axes. Text has its position on all three.
fn sections(binder: &Binder) -> Result<[usize; 3]> {
    let sections: Vec<usize> = binder.optional("rope.dimension_sections")?.unwrap_or_default();
    let fourth = "the key rope.dimension_sections asks for arithmetic that Strata does not have";
    binder.check(sections.iter().skip(3).all(|&pairs| pairs == 0), fourth)?;
    Ok(std::array::from_fn(|axis| sections.get(axis).map_or(0, |&pairs| pairs.min(1 << 20))))
}

/// DeepSeek's YaRN multiplies the whole of each score by this, in place of RoPE's magnitude.
pub fn score_factor(binder: &Binder) -> Result<f32> {
    let multiplier = binder.scale_or("rope.scaling.yarn_log_multiplier", 0.0)?;
    Ok((1.0 + multiplier * factor(binder)?.ln().max(0.0) as f32).powi(2))
}

fn positive(binder: &Binder, key: &str, default: f32) -> Result<f32> {
    let value = binder.scale_or(key, default)?;
    binder.check(value > 0.0, format_args!("{key} is {value}, which is not positive")).map(|()| value)
}

fn base(binder: &Binder, suffix: &str) -> Result<f32> {
    positive(binder, &format!("rope.freq_base{suffix}"), 10_000.0)
}

fn kind(binder: &Binder) -> Result<String> {
    Ok(binder.optional("rope.scaling.type")?.unwrap_or_else(|| "linear".into()))
}

/// How many times the original context the model reaches.
fn factor(binder: &Binder) -> Result<f64> {
    let factor = positive(binder, "rope.scaling.factor", positive(binder, "rope.scale_linear", 1.0)?)?;
    Ok(if kind(binder)? == "none" { 1.0 } else { factor.into() })
}

fn original_context(binder: &Binder) -> Result<usize> {
    let original = binder.optional("rope.scaling.original_context_length")?.filter(|&positions| positions > 0);
    original.map_or_else(|| binder.key("context_length"), Ok)
}

/// Pairs that turn often within the original context stay as they are, slow ones take the whole factor, and a ramp
/// joins the two.
fn yarn_divisors(binder: &Binder, pairs: usize, convention: Convention) -> Result<Vec<f64>> {
    let factor = factor(binder)?;
    let context = original_context(binder)? as f64;
    let base = f64::from(base(binder, "")?);
    let pair_that_turns = |times: f32| pairs as f64 * (context / (f64::from(times) * TAU)).log(base);
    let mut first = pair_that_turns(positive(binder, "rope.scaling.yarn_beta_fast", 32.0)?).max(0.0);
    let mut last = pair_that_turns(positive(binder, "rope.scaling.yarn_beta_slow", 1.0)?).min((2 * pairs - 1) as f64);
    if binder.optional("rope.scaling.yarn_truncate")?.unwrap_or(convention.truncates) {
        (first, last) = (first.floor(), last.ceil());
    }
    let extrapolation = f64::from(binder.optional::<f32>("rope.scaling.yarn_ext_factor")?.unwrap_or(1.0));
    let divisor = |pair: usize| {
        let kept = extrapolation * (1.0 - ((pair as f64 - first) / (last - first).max(1e-3)).clamp(0.0, 1.0));
        (kept + (1.0 - kept) / factor).recip()
    };
    Ok((0..pairs).map(divisor).collect())
}

fn yarn_magnitude(binder: &Binder) -> Result<f32> {
    let usual = if score_factor(binder)? == 1.0 { 1.0 + 0.1 * factor(binder)?.ln().max(0.0) as f32 } else { 1.0 };
    // The converter writes two options to this key: the magnitude itself, and a factor below 1 that cancels the usual.
    let given = positive(binder, "rope.scaling.yarn_attn_factor", usual)?;
    Ok(if given < 1.0 { given * usual } else { given })
}
