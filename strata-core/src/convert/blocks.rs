//! The attention and the feed-forward networks that most families share.

use super::layout::{Care, Layout};
use super::source::Source;
use crate::Result;
use crate::error::ensure;

/// What most checkpoints call an expert's gate, up and down.
pub const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

#[derive(Clone, Copy)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_width: usize,
    /// Whether GGUF turns neighbouring pairs of a head, where the checkpoint turns its two halves against each other.
    pub pairs_neighbours: bool,
    pub has_norms: bool,
    /// Whether a gate follows each head's query.
    pub is_gated: bool,
    /// Whether it keeps only its latest positions.
    pub has_window: bool,
}

impl Attention {
    /// The plainest kind, in the config's sizes.
    pub fn new(layout: &mut Layout) -> Result<Self> {
        let heads = layout.size("num_attention_heads", "attention.head_count")?;
        let kv_heads = layout.config.size_or("num_key_value_heads", heads)?;
        let head_width = layout.config.size_or("head_dim", layout.width / heads)?;
        layout.count("attention.head_count_kv", kv_heads);
        layout.count("attention.key_length", head_width);
        layout.count("attention.value_length", head_width);
        Ok(Self {
            heads,
            kv_heads,
            head_width,
            pairs_neighbours: false,
            has_norms: false,
            is_gated: false,
            has_window: false,
        })
    }

    pub fn add(self, layout: &mut Layout) -> Result<()> {
        layout.norm("input_layernorm", "attn_norm", layout.width)?;
        self.add_queries(layout)?;
        self.add_keys(layout)?;
        self.add_values(layout)?;
        self.add_output(layout)
    }

    pub fn add_queries(self, layout: &mut Layout) -> Result<()> {
        self.add_turned(layout, "q", self.heads * (1 + usize::from(self.is_gated)))
    }

    /// Also counts the layer's KV cache.
    pub fn add_keys(self, layout: &mut Layout) -> Result<()> {
        layout.cache_values += if self.has_window { 0 } else { 2 * self.kv_heads * self.head_width };
        self.add_turned(layout, "k", self.kv_heads)
    }

    pub fn add_values(self, layout: &mut Layout) -> Result<()> {
        let shape = [layout.width, self.kv_heads * self.head_width];
        linear(layout, "self_attn.v_proj", "attn_v", shape, Care::High, |row| row)
    }

    pub fn add_output(self, layout: &mut Layout) -> Result<()> {
        let shape = [self.heads * self.head_width, layout.width];
        linear(layout, "self_attn.o_proj", "attn_output", shape, layout.care_of_dense(), |row| row)
    }

    fn add_turned(self, layout: &mut Layout, part: &str, heads: usize) -> Result<()> {
        let head = self.head_width;
        if self.has_norms {
            layout.norm(&format!("self_attn.{part}_norm"), &format!("attn_{part}_norm"), head)?;
        }
        let source_row = move |row: usize| match self.pairs_neighbours {
            true => row / head * head + row % 2 * (head / 2) + row % head / 2,
            false => row,
        };
        let [from, to] = [format!("self_attn.{part}_proj"), format!("attn_{part}")];
        linear(layout, &from, &to, [layout.width, heads * head], layout.care_of_dense(), source_row)
    }
}

/// A matrix and any bias, with their rows in another order.
fn linear(
    layout: &mut Layout,
    from: &str,
    to: &str,
    shape: [usize; 2],
    care: Care,
    source_row: impl Fn(usize) -> usize + Copy + Send + Sync + 'static,
) -> Result<()> {
    let matrix = layout.take(&format!("{from}.weight"), &shape)?;
    layout.push(&format!("{to}.weight"), &shape, care, matrix.rows(source_row));
    if layout.has(&format!("{from}.bias")) {
        let bias = layout.take(&format!("{from}.bias"), &shape[1..])?;
        layout.push(&format!("{to}.bias"), &shape[1..], Care::Exact, bias.columns(source_row));
    }
    Ok(())
}

impl Layout<'_> {
    /// Beside a stack of experts, the other matrices are a small part of the file that every token goes through.
    pub fn care_of_dense(&self) -> Care {
        if self.keys.contains_key("expert_count") { Care::High } else { Care::Normal }
    }

    /// The first and last layers' outputs hold the largest activations.
    pub fn care_of_down(&self, layer: usize) -> Care {
        let edge = self.layers.div_ceil(8);
        if (edge..self.layers - edge).contains(&layer) { Care::Normal } else { Care::High }
    }

    /// A network whose tensors lie under `scope`. `suffix` follows their names in GGUF.
    pub fn ffn(&mut self, scope: &str, suffix: &str, hidden: usize, layer: usize) -> Result<()> {
        let care = self.care_of_dense();
        let down_care = if care == Care::High { care } else { self.care_of_down(layer) };
        for part in ["gate", "up"] {
            self.weight(&format!("{scope}.{part}_proj"), &format!("ffn_{part}{suffix}"), &[self.width, hidden], care)?;
        }
        self.weight(&format!("{scope}.down_proj"), &format!("ffn_down{suffix}"), &[hidden, self.width], down_care)
    }
}

#[derive(Clone, Copy)]
pub struct Experts {
    pub count: usize,
    pub hidden: usize,
}

impl Experts {
    /// `count` and `used` name the config's keys.
    pub fn new(layout: &mut Layout, count: &str, used: &str, hidden: usize) -> Result<Self> {
        let count = layout.size(count, "expert_count")?;
        let used = layout.size(used, "expert_used_count")?;
        ensure!(used <= count, File, "a token cannot use {used} of {count} experts");
        Ok(Self { count, hidden })
    }

    pub fn add_router(self, layout: &mut Layout, name: &str) -> Result<()> {
        layout.weight(name, "ffn_gate_inp", &[layout.width, self.count], Care::Exact)
    }

    /// The experts under `scope`: each with matrices of these names, or all in two stacks.
    pub fn add(self, layout: &mut Layout, scope: &str, names: [&str; 3], layer: usize) -> Result<()> {
        let both = format!("{scope}.gate_up_proj");
        if layout.has(&both) {
            return self.add_stacked(layout, &both, &format!("{scope}.down_proj"), layer);
        }
        let [hidden, width] = [self.hidden, layout.width];
        let mut take = |name: &str, shape: [usize; 2]| {
            layout.take_each((0..self.count).map(|expert| format!("{scope}.{expert}.{name}.weight")), &shape)
        };
        let views =
            [take(names[0], [width, hidden])?, take(names[1], [width, hidden])?, take(names[2], [hidden, width])?];
        self.push(layout, views, layer);
        Ok(())
    }

    /// In the stack `both`, each expert's gate is followed by its up matrix.
    pub fn add_stacked(self, layout: &mut Layout, both: &str, down: &str, layer: usize) -> Result<()> {
        let Self { count, hidden } = self;
        let both = layout.take(both, &[layout.width, 2 * hidden, count])?;
        let half = |half: usize| both.clone().rows(move |row| (2 * (row / hidden) + half) * hidden + row % hidden);
        let down = layout.take(down, &[hidden, layout.width, count])?;
        self.push(layout, [half(0), half(1), down], layer);
        Ok(())
    }

    pub fn push(self, layout: &mut Layout, [gate, up, down]: [impl Into<Source>; 3], layer: usize) {
        let Self { count, hidden } = self;
        layout.push("ffn_gate_exps.weight", &[layout.width, hidden, count], Care::Normal, gate);
        layout.push("ffn_up_exps.weight", &[layout.width, hidden, count], Care::Normal, up);
        layout.push("ffn_down_exps.weight", &[hidden, layout.width, count], layout.care_of_down(layer), down);
    }
}
