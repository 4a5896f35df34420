//! The architectures. Each file reads its keys, binds its tensors and says what each layer is.
//! `docs/adding-a-model.md` is a guide.

mod deepseek2;
mod gemma4;
mod glm4moe;
mod gpt_oss;
mod llama;
mod qwen3;
mod qwen35;
mod qwen4exp;

use super::binder::Binder;
use super::transformer::{Input, Layer, Scales};
use crate::{Log, Result};

const ALL: &[Architecture] = &[
    deepseek2::DEEPSEEK2,
    gemma4::GEMMA4,
    glm4moe::GLM4_MOE,
    gpt_oss::GPT_OSS,
    llama::GRANITE_MOE,
    llama::LLAMA,
    qwen3::DENSE,
    qwen3::MOE,
    qwen35::DENSE,
    qwen35::MOE,
    qwen35::NEXT,
    qwen4exp::QWEN4EXP,
];

/// Binds something of the block with this number. Tensor names are relative to that block.
type BindBlock<T> = fn(&mut Binder, usize) -> Result<T>;

pub struct Architecture {
    /// The value of `general.architecture`.
    pub name: &'static str,
    /// Judges the keys that concern the whole model.
    pub check: fn(&Binder, &Log) -> Result<()>,
    pub scales: fn(&Binder) -> Result<Scales>,
    pub layer: BindBlock<Layer>,
    /// How the output matrix reads the residual.
    pub output: fn(&mut Binder) -> Result<Input>,
    /// The layer of the MTP head, and how its output matrix reads the residual.
    pub mtp: Option<BindBlock<(Layer, Input)>>,
}

impl Architecture {
    /// These layers and then `output_norm`, with no scales and no MTP head.
    const fn new(name: &'static str, layer: BindBlock<Layer>) -> Self {
        Self {
            name,
            check: |_, _| Ok(()),
            scales: |_| Ok(Scales::default()),
            layer,
            output: |binder| Input::norm(binder, "output_norm"),
            mtp: None,
        }
    }

    pub fn of(binder: &Binder) -> Result<&'static Self> {
        let name = binder.architecture();
        ALL.iter().find(|known| known.name == name).ok_or_else(|| {
            let known = Vec::from_iter(ALL.iter().map(|known| known.name)).join(", ");
            binder.fault(format_args!("the architecture {name:?} is not supported; Strata runs {known}"))
        })
    }
}
