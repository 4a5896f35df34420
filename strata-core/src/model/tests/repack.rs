//! Rewrites a fixture the ways that converters write models.

use std::path::{Path, PathBuf};

use strata_sim::TempFile;

use crate::gguf::{Gguf, Value, Writer};
use crate::quant::Format;

/// A stacked tensor and its parts, first part first.
const STACKS: [(&str, &[&str]); 6] = [
    ("hc_attn_down_inject", &["hc_attn_down", "hc_attn_inject"]),
    ("hc_ffn_down_inject", &["hc_ffn_down", "hc_ffn_inject"]),
    ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
    ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ("ffn_gate_up_exps", &["ffn_gate_exps", "ffn_up_exps"]),
];

pub struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub format: Format,
    pub bytes: Vec<u8>,
}

/// A model's architecture, its keys and its tensors.
fn read(source: &Path) -> (String, Writer, Vec<Tensor>) {
    let gguf = Gguf::open(source).unwrap();
    let (keys, names) = gguf.contents();
    let mut writer = Writer::default();
    keys.iter().for_each(|(name, value)| _ = writer.key(name, value.clone()));
    let tensors = names.map(|name| {
        let crate::gguf::Tensor { shape, rows } = gguf.tensor(name).unwrap().unwrap();
        let mut bytes = vec![0; rows.bytes()];
        rows.read(0, &mut bytes).unwrap();
        Tensor { name: name.clone(), shape, format: rows.format, bytes }
    });
    (gguf.require("general.architecture").unwrap(), writer, tensors.collect())
}

/// Adds the tensors to a header, and gives their data.
fn declare(writer: &mut Writer, tensors: &[Tensor]) -> Vec<u8> {
    tensors.iter().for_each(|tensor| _ = writer.tensor(&tensor.name, &tensor.shape, tensor.format));
    Vec::from_iter(tensors.iter().map(|tensor| &tensor.bytes[..])).concat()
}

pub fn write(path: &Path, mut keys: Writer, tensors: &[Tensor]) {
    let data = declare(&mut keys, tensors);
    let mut output = keys.create(path).unwrap();
    output.write(&data).and_then(|()| output.finish()).unwrap();
}

/// A copy of a model, after `change` was given its architecture, its keys and its tensors.
pub fn edit(source: &Path, change: impl FnOnce(&str, &mut Writer, &mut Vec<Tensor>)) -> TempFile {
    let (architecture, mut keys, mut tensors) = read(source);
    change(&architecture, &mut keys, &mut tensors);
    let copy = TempFile::default();
    write(copy.path(), keys, &tensors);
    copy
}

/// Writes the target as three shards with stacked projections, and the MTP head as a side file.
pub fn stack_and_split(source: &Path, folder: &Path) -> (Vec<PathBuf>, PathBuf) {
    let (_, keys, tensors) = read(source);
    let draft = tensors.iter().find_map(|tensor| tensor.name.strip_suffix("nextn.eh_proj.weight")).unwrap();
    let stacks = tensors.iter().filter_map(|tensor| stacked(&tensors, tensor));
    let (side, target): (Vec<_>, Vec<_>) = stacks.partition(|tensor| tensor.name.starts_with(draft));
    let write = |stem: &str, tensors: &[Tensor], shards: usize| {
        let mut writer = keys.clone();
        let data = declare(&mut writer, tensors);
        let counts: Vec<_> = (0..shards).map(|shard| (tensors.len() + shard) / shards).collect();
        writer.write_split(&folder.join(stem), &counts, &data).unwrap()
    };
    (write("target", &target, 3), write("draft", &side, 1).remove(0))
}

/// The stack that `first` starts, which may be of it alone; nothing if it is a later part of one.
fn stacked(all: &[Tensor], first: &Tensor) -> Option<Tensor> {
    let role = first.name.trim_end_matches(".weight").rsplit('.').next()?;
    let alone = [role];
    let (whole, roles) = STACKS.into_iter().find(|(_, parts)| parts.contains(&role)).unwrap_or((role, &alone));
    let find = |part: &&str| all.iter().find(|tensor| tensor.name == first.name.replace(role, part));
    let parts: Vec<_> = roles.iter().map(|part| find(part).unwrap()).collect();
    let mut shape = first.shape.clone();
    if parts.len() > 1 {
        shape[1] = parts.iter().map(|part| part.shape[1]).sum();
    }
    // Each expert has its own stack.
    let count = shape.get(2).copied().unwrap_or(1);
    let pieces =
        (0..count).flat_map(|n| parts.iter().flat_map(move |part| part.bytes.chunks(part.bytes.len() / count).nth(n)));
    let bytes = Vec::from_iter(pieces).concat();
    (role == roles[0]).then(|| Tensor { name: first.name.replace(role, whole), shape, format: first.format, bytes })
}

/// Copies a model with only the last tap of each convolution: alone, or with zeros for the others.
pub fn keep_last_tap(source: &Path, alone: bool) -> TempFile {
    edit(source, |architecture, keys, tensors| {
        for Tensor { shape, format, bytes, .. } in tensors.iter_mut().filter(|tensor| tensor.name.contains("conv1d")) {
            let earlier = format.bytes(shape[0] - 1);
            let zeros = vec![0; if alone { 0 } else { earlier }];
            *bytes =
                bytes.chunks(format.bytes(shape[0])).flat_map(|taps| [&zeros, &taps[earlier..]].concat()).collect();
            shape.drain(..usize::from(alone));
        }
        if alone {
            keys.key(format!("{architecture}.ssm.conv_kernel"), 1_u32)
                .key(format!("{architecture}.ple.conv_kernel"), 1_u32);
        }
    })
}

/// A tensor of f32 values: its name, its shape, and the one value that fills it.
pub type Filled<'a> = (&'a str, &'a [usize], f32);

/// Copies a model with more tensors, and with keys under its architecture's prefix set.
pub fn extend(source: &Path, more_keys: &[(&str, Value)], more_tensors: &[Filled]) -> TempFile {
    edit(source, |architecture, keys, tensors| {
        more_keys.iter().for_each(|(name, value)| _ = keys.key(format!("{architecture}.{name}"), value.clone()));
        for &(name, shape, value) in more_tensors {
            let bytes = value.to_le_bytes().repeat(shape.iter().product());
            tensors.push(Tensor { name: name.into(), shape: shape.into(), format: Format::F32, bytes });
        }
    })
}
