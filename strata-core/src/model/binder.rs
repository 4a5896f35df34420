//! Checks a file's keys and tensors once, and turns them into a backend's handles.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use super::lookup::Table;
use super::unbound::{block_of, check_keys, check_tensors};
use crate::backend::{Buffer, Declare, Linear, Matrix, Memory, MemoryShape, Norm, Vector, read_values};
use crate::error::error;
use crate::gguf::{FromValue, Gguf, Rows};
use crate::{Error, Log, Result};

/// No width or count of a real model comes near this, and products of three such sizes cannot overflow.
const MAX_SIZE: usize = 1 << 20;
const MAX_LAYERS: usize = 1024;

pub struct Binder<'a> {
    pub loader: &'a mut dyn Declare,
    gguf: &'a Gguf,
    architecture: String,
    /// The block whose tensors are being bound, if any.
    block: Option<usize>,
    buffers: HashMap<(&'static str, usize), Buffer>,
    /// By the block that owns them.
    memories: HashMap<usize, Memory>,
    /// The keys that were asked for, less their prefix, and the tensors that were bound or excused.
    read_keys: RefCell<HashSet<String>>,
    bound_tensors: RefCell<HashSet<String>>,
}

impl<'a> Binder<'a> {
    pub fn new(gguf: &'a Gguf, loader: &'a mut dyn Declare) -> Result<Self> {
        let architecture = gguf.require("general.architecture")?;
        Ok(Self {
            loader,
            gguf,
            architecture,
            block: None,
            buffers: HashMap::new(),
            memories: HashMap::new(),
            read_keys: RefCell::default(),
            bound_tensors: RefCell::default(),
        })
    }

    /// Refuses a model with keys or tensors that nothing has bound. `draft` is the file whose MTP head was bound.
    pub fn finish(&self, draft: Option<&Gguf>, log: &Log) -> Result<()> {
        let layers = self.layers()?;
        let draft_blocks = layers..self.size("block_count")?;
        let bound = self.bound_tensors.borrow();
        let is_draft = |name: &str| block_of(name).is_some_and(|block| draft_blocks.contains(&block));
        let is_accounted_for = |name: &str| bound.contains(name) || is_draft(name);
        check_tensors(self.gguf, is_accounted_for, "choose another conversion of this model")?;
        check_keys(self.gguf, &self.architecture, &self.read_keys.borrow(), log)?;

        let own_draft = draft.filter(|&file| std::ptr::eq(file, self.gguf)).map(|_| layers);
        let unused = self.gguf.tensor_names().filter(|name| is_draft(name) && block_of(name) != own_draft).count();
        if unused > 0 {
            log.info(self.fault(format_args!("{unused} tensors belong to a draft head that is not in use")));
        }
        let Some(file) = draft else { return Ok(()) };
        // The rest of a side file is copies of the model's own tensors.
        let is_accounted_for = |name: &str| bound.contains(name) || block_of(name) != Some(layers);
        check_tensors(file, is_accounted_for, "choose another draft head, or set spec = 1 to run without one")?;
        if own_draft.is_none() {
            check_keys(file, &self.architecture, &self.read_keys.borrow(), log)?;
        }
        Ok(())
    }

    /// Says that a tensor, if the file has it, is left out on purpose.
    pub fn excuse(&self, name: &str) {
        self.bound_tensors.borrow_mut().insert(self.full_name(name));
    }

    pub fn architecture(&self) -> &str {
        &self.architecture
    }

    /// An error about the file being read.
    pub fn fault(&self, cause: impl Display) -> Error {
        error!(File, "{}: {cause}", self.gguf.path().display())
    }

    pub fn check(&self, holds: bool, otherwise: impl Display) -> Result<()> {
        if holds { Ok(()) } else { Err(self.fault(otherwise)) }
    }

    /// A key under the architecture's prefix.
    pub fn optional<T: FromValue>(&self, key: &str) -> Result<Option<T>> {
        self.gguf.get(&self.note_key(key))
    }

    pub fn key<T: FromValue>(&self, key: &str) -> Result<T> {
        self.gguf.require(&self.note_key(key))
    }

    /// A key that has one value for the model, or one for each block.
    pub fn of_layer<T: FromValue>(&self, key: &str) -> Result<Option<T>> {
        let (Some(block), Ok(Some(values))) = (self.block, self.optional::<Vec<T>>(key)) else {
            return self.optional(key);
        };
        let missing = || self.fault(format_args!("{}.{key} has no value for block {block}", self.architecture));
        values.into_iter().nth(block).ok_or_else(missing).map(Some)
    }

    /// A multiplier. Files write 0 for one that is not set.
    pub fn scale_or(&self, key: &str, default: f32) -> Result<f32> {
        Ok(self.optional(key)?.filter(|&scale| scale != 0.0).unwrap_or(default))
    }

    /// Counts a key as read, and gives its full name.
    fn note_key(&self, key: &str) -> String {
        self.read_keys.borrow_mut().insert(key.to_owned());
        format!("{}.{key}", self.architecture)
    }

    /// A width or a count.
    pub fn size(&self, key: &str) -> Result<usize> {
        let size = self.of_layer(key)?.map_or_else(|| self.key(key), Ok)?;
        let prefix = &self.architecture;
        self.check((1..=MAX_SIZE).contains(&size), format_args!("{prefix}.{key} is {size}, not 1 to {MAX_SIZE}"))?;
        Ok(size)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        if self.of_layer::<usize>(key)?.is_some() { self.size(key) } else { Ok(default) }
    }

    /// D: the width of a residual stream.
    pub fn width(&self) -> Result<usize> {
        self.size("embedding_length")
    }

    /// L: the target's layers.
    pub fn layers(&self) -> Result<usize> {
        let blocks = self.size("block_count")?;
        let layers = blocks.saturating_sub(self.optional("nextn_predict_layers")?.unwrap_or(0));
        self.check((1..=MAX_LAYERS).contains(&layers), format_args!("{layers} layers is not 1 to {MAX_LAYERS}"))?;
        Ok(layers)
    }

    /// The file that holds the MTP head, if any does. `has_mtp` says whether the architecture has one.
    pub fn find_draft(&self, has_mtp: bool, side_file: Option<&'a Gguf>) -> Result<Option<&'a Gguf>> {
        let layers = self.layers()?;
        let file = side_file.unwrap_or(self.gguf);
        let architecture: String = file.require("general.architecture")?;
        let found = architecture == self.architecture
            && has_mtp
            && file.tensor(&format!("blk.{layers}.nextn.eh_proj.weight"))?.is_some();
        if side_file.is_some() && !found {
            return Err(error!(
                File,
                "{}: this {architecture} file holds no draft head for a {} model of {layers} layers; set `mtp` to the \
                 file made for this model, or leave it unset",
                file.path().display(),
                self.architecture
            ));
        }
        Ok(found.then_some(file))
    }

    /// Binds one block's tensors.
    pub fn layer<T>(&mut self, layer: usize, bind: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = self.block.replace(layer);
        self.loader.declare_layer(Some(layer));
        let bound = bind(self);
        self.loader.declare_layer(None);
        self.block = outer;
        bound
    }

    /// Binds tensors that belong to no block, for the use of the current one.
    pub fn global<T>(&mut self, bind: impl FnOnce(&mut Self) -> T) -> T {
        self.within(None, bind)
    }

    /// The same for the tensors of another block.
    pub fn within<T>(&mut self, block: Option<usize>, bind: impl FnOnce(&mut Self) -> T) -> T {
        let own = std::mem::replace(&mut self.block, block);
        let bound = bind(self);
        self.block = own;
        bound
    }

    /// Binds the block after the target, from the file that holds it.
    pub fn draft_layer<T>(&mut self, file: &'a Gguf, bind: impl FnOnce(&mut Self, usize) -> Result<T>) -> Result<T> {
        let (layer, width) = (self.layers()?, self.width()?);
        let main = std::mem::replace(&mut self.gguf, file);
        let remedy = "set `mtp` to the file made for this model, or leave it unset";
        self.check(self.width()? == width, format_args!("this draft head is for a model of another width; {remedy}"))?;
        let bound = self.layer(layer, |binder| bind(binder, layer));
        self.gguf = main;
        bound
    }

    /// Activations. Layers run one after another, so all that ask for the same name and width share them.
    pub fn buffer(&mut self, name: &'static str, width: usize) -> Buffer {
        *self.buffers.entry((name, width)).or_insert_with(|| self.loader.declare_buffer(width))
    }

    /// A buffer that only this kind of block uses, and that it needs no more once it has its output.
    pub fn temporary(&mut self, block: &'static str, name: &'static str, width: usize) -> Buffer {
        let buffer = self.buffer(name, width);
        self.loader.declare_temporary(block, buffer);
        buffer
    }

    /// A memory shared by all layers that name the same block as its `owner`.
    pub fn shared_memory(&mut self, owner: usize, shape: MemoryShape) -> Memory {
        *self.memories.entry(owner).or_insert_with(|| self.loader.declare_memory(shape))
    }

    /// Names are given less `blk.<layer>.` and, unless they have their own ending, less `.weight`.
    fn full_name(&self, name: &str) -> String {
        let complete = name == "ssm_a" || name.ends_with(".bias") || name.ends_with(".scale");
        let scope = self.block.map(|block| format!("blk.{block}.")).unwrap_or_default();
        format!("{scope}{name}{}", if complete { "" } else { ".weight" })
    }

    pub fn has(&self, name: &str) -> Result<bool> {
        Ok(self.gguf.tensor(&self.full_name(name))?.is_some())
    }

    /// A tensor's rows, whatever their number.
    pub fn table(&self, name: &str, columns: usize, scale: f32) -> Result<Table> {
        let count = self.gguf.tensor(&self.full_name(name))?.map_or(1, |tensor| tensor.rows.count);
        Ok(Table::new(self.rows(name, &[columns, count])?, scale))
    }

    /// A tensor of exactly this shape, fastest axis first.
    pub fn rows(&self, name: &str, shape: &[usize]) -> Result<Rows> {
        let name = self.full_name(name);
        let tensor = self.gguf.tensor(&name)?.ok_or_else(|| self.fault(format_args!("tensor {name} is missing")))?;
        let significant = |shape: &[usize]| shape.iter().rposition(|&size| size != 1).map_or(0, |last| last + 1);
        self.check(
            tensor.shape[..significant(&tensor.shape)] == shape[..significant(shape)],
            format_args!("tensor {name} has the shape {:?}, but the model's keys imply {shape:?}", tensor.shape),
        )?;
        self.bound_tensors.borrow_mut().insert(name);
        Ok(tensor.rows)
    }

    /// As [`Binder::rows`], for weights that multiply activations.
    pub fn matrix_rows(&self, name: &str, shape: &[usize]) -> Result<Rows> {
        let rows = self.rows(name, shape)?;
        let name = self.full_name(name);
        self.check(
            rows.columns.is_multiple_of(32),
            format_args!("tensor {name} has rows of {} values; Strata needs a multiple of 32", rows.columns),
        )?;
        Ok(rows)
    }

    pub fn matrix(&mut self, name: &str, columns: usize, rows: usize) -> Result<Matrix> {
        let source = self.matrix_rows(name, &[columns, rows])?;
        Ok(self.loader.declare_matrix(source))
    }

    /// A matrix, and its bias if the file has one.
    pub fn linear(&mut self, name: &str, columns: usize, rows: usize) -> Result<Linear> {
        let matrix = self.matrix(name, columns, rows)?;
        Ok(Linear { matrix, bias: self.optional_vector(&format!("{name}.bias"), rows)? })
    }

    /// [`Binder::stack`] with the biases that the file has.
    pub fn linears<const N: usize>(
        &mut self,
        stacked: &str,
        columns: usize,
        parts: [(&str, usize); N],
    ) -> Result<[Linear; N]> {
        let mut linears = self.stack(stacked, columns, parts)?.map(Linear::from);
        let total = parts.iter().map(|&(_, rows)| rows).sum();
        let stacked = format!("{stacked}.bias");
        let mut biases = self.has(&stacked)?.then(|| self.values(&stacked, &[total])).transpose()?;
        for (linear, (name, rows)) in linears.iter_mut().zip(parts) {
            linear.bias = match &mut biases {
                Some(biases) => Some(self.loader.declare_vector(biases.drain(..rows).collect())),
                None => self.optional_vector(&format!("{name}.bias"), rows)?,
            };
        }
        Ok(linears)
    }

    /// Matrices that a file holds either apart or stacked under one name.
    pub fn stack<const N: usize>(
        &mut self,
        stacked: &str,
        columns: usize,
        parts: [(&str, usize); N],
    ) -> Result<[Matrix; N]> {
        let total = parts.iter().map(|&(_, rows)| rows).sum();
        let whole = self.has(stacked)?.then(|| self.matrix_rows(stacked, &[columns, total])).transpose()?;
        let mut matrices = [Matrix { id: 0, rows: 0, columns }; N];
        let mut first = 0;
        for (matrix, (name, rows)) in matrices.iter_mut().zip(parts) {
            *matrix = match &whole {
                Some(whole) => self.loader.declare_matrix(whole.slice(first..first + rows)),
                None => self.matrix(name, columns, rows)?,
            };
            first += rows;
        }
        Ok(matrices)
    }

    /// Matrices of a tensor that has `groups` runs of rows, each with the same parts. For each matrix, `parts` lists
    /// the lengths of its own. It gets the first of them from every group, then the second, and so on.
    pub fn ungroup<const N: usize>(
        &mut self,
        name: &str,
        columns: usize,
        groups: usize,
        parts: [&[usize]; N],
    ) -> Result<[Matrix; N]> {
        let stride: usize = parts.iter().copied().flatten().sum();
        let whole = self.matrix_rows(name, &[columns, groups * stride])?;
        let mut next = 0;
        Ok(parts.map(|lengths| {
            let rows = lengths.iter().flat_map(|&len| {
                next += len;
                let own = next - len..next;
                (0..groups).flat_map(move |group| own.clone().map(move |row| group * stride + row))
            });
            self.loader.declare_matrix(whole.pick(rows))
        }))
    }

    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        // Converters squeeze a convolution of one tap down to a vector.
        let is_flat = self.gguf.tensor(&self.full_name(name))?.is_some_and(|tensor| tensor.shape.len() == 1);
        read_values(&self.rows(name, if is_flat && matches!(shape, [1, _]) { &shape[1..] } else { shape })?)
    }

    pub fn vector(&mut self, name: &str, shape: &[usize]) -> Result<Vector> {
        let values = self.values(name, shape)?;
        Ok(self.loader.declare_vector(values))
    }

    pub fn optional_vector(&mut self, name: &str, len: usize) -> Result<Option<Vector>> {
        self.has(name)?.then(|| self.vector(name, &[len])).transpose()
    }

    /// A norm over `groups` runs of `group` values.
    pub fn norm(&mut self, name: &str, group: usize, groups: usize) -> Result<Norm> {
        let epsilon = self.key("attention.layer_norm_rms_epsilon")?;
        Ok(Norm::rms(self.vector(name, &[group * groups])?, group, epsilon))
    }

    /// The token embeddings, and the output matrix, which may be the same tensor.
    pub fn vocabulary(&mut self, embedding_scale: f32) -> Result<(Table, Matrix)> {
        let width = self.width()?;
        let embeddings = self.table("token_embd", width, embedding_scale)?;
        let output = if self.has("output")? { "output" } else { "token_embd" };
        let output = self.matrix(output, width, embeddings.len())?;
        Ok((embeddings, output))
    }

    /// An MTP head's own output matrix, or else the model's.
    pub fn draft_output(&mut self, shared: Matrix) -> Result<Matrix> {
        let own = "nextn.shared_head_head";
        if self.has(own)? { self.matrix(own, shared.columns, shared.rows) } else { Ok(shared) }
    }

    /// An MTP head's own embeddings of `vocabulary` tokens, if it has any.
    pub fn draft_embeddings(&mut self, file: &'a Gguf, vocabulary: usize) -> Result<Option<Table>> {
        self.draft_layer(file, |binder, _| {
            let own = "nextn.embed_tokens";
            binder.has(own)?.then(|| Ok(Table::new(binder.rows(own, &[binder.width()?, vocabulary])?, 1.0))).transpose()
        })
    }
}
